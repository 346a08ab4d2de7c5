"""Reads which choices are legal from an observation's entry `action_mask`."""

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.nest import Nest, Path, leaves, leaves_with_paths, map_nest, pick
from alf_async.core.spaces import Features, Space, bounds, space_nest

MASK = "action_mask"
# The entries of a transformed observation for the legal choices, and for itself if it is no dict.
_LEGAL, _REST = "alf_async/legal", "alf_async/rest"

# Bool [batch, branches, choices], or () without a mask. A branch is one element of a space of choices.
# Branches are in the action space's order, and the short ones are padded with False.
Legal: TypeAlias = Any


class ActionMask(nn.Module):
    """A branch for which the mask allows nothing gets its first choice, as in gymnasium's `sample`.

    That is so while it is another player's turn. Such a step then has no entropy and teaches no actor.
    """

    source: torch.Tensor  # [branches * choices]: the element of the flattened mask that speaks of each
    covered: torch.Tensor  # [branches, choices]: whether one does
    free: torch.Tensor  # [branches, choices]: the choices of the branches that have no mask
    first: torch.Tensor  # [choices]

    def __init__(self, observation: Nest, action_space: Space) -> None:
        """The leaves of `observation` are spaces, or the arrays of one step."""
        super().__init__()
        actions = space_nest(action_space, "action")
        counts = {path: _counts(leaf) for path, leaf in leaves_with_paths(actions)}
        self._counts = [count for own in counts.values() for count in own]
        self.is_given = bool(self._counts) and isinstance(observation, dict) and MASK in observation
        mask = observation[MASK] if self.is_given else ()
        self._paths, numbers = [path for path, _ in leaves_with_paths(mask)], itertools.count()
        positions = map_nest(lambda leaf: list(itertools.islice(numbers, math.prod(np.shape(leaf)))), mask)
        is_encoded = any(isinstance(leaf, Features) for leaf in leaves(mask))  # it was taken for a camera
        found = {} if is_encoded else dict(_match(positions, actions))
        self._size, self._obeyed = next(numbers), sum(map(len, found.values()))
        if self._obeyed:
            real = np.arange(max(self._counts)) < np.array(self._counts)[:, None]
            source = np.full(real.shape, -1)
            source[real] = np.concatenate([found.get(path, [-1] * sum(own)) for path, own in counts.items()])
            constants = {
                "source": source.clip(0).ravel(),
                "covered": source >= 0,
                "free": real & (source < 0),
                "first": np.arange(real.shape[1]) == 0,
            }
            for name, constant in constants.items():
                self.register_buffer(name, torch.tensor(constant), persistent=False)

    def warn_if_unfit(self) -> None:
        if self._obeyed < self._size:
            logging.getLogger("alf_async").warning(
                f"The observation's {MASK} does not fit the action, whose elements have {self._counts} "
                f"choices, so {self._size - self._obeyed} of its {self._size} values are NOT obeyed. Make it "
                f"flat, with one value for each choice, which is {sum(self._counts)} in all."
            )

    def legal(self, observation: Nest) -> Legal:
        if not self._obeyed:
            return ()
        parts = [pick(observation[MASK], path) for path in self._paths]
        flat = torch.cat([part.reshape(len(part), -1).float() for part in parts], dim=1)
        given = flat.index_select(1, self.source).reshape(-1, *self.covered.shape) != 0
        legal = (given & self.covered) | self.free
        return legal | (self.first & ~legal.any(2, keepdim=True))

    def forward(self, observation: Nest) -> tuple[Nest, Legal]:
        """Undoes `with_legal`. Returns what an encoder is to see, with its mask, and the legal choices."""
        if not (isinstance(observation, dict) and _LEGAL in observation):
            return observation, self.legal(observation)
        entries = {key: entry for key, entry in observation.items() if key != _LEGAL}
        return entries.get(_REST, entries), observation[_LEGAL]


def with_legal(observation: Nest, legal: Legal) -> Nest:
    """Carries the legal choices beside an observation whose own mask may be stacked, scaled or gone."""
    return {**(observation if isinstance(observation, dict) else {_REST: observation}), _LEGAL: legal}


def space_beside_legal(space: Space) -> Space:
    """Says where the leaves of `space` lie in what `with_legal` gives."""
    return space if isinstance(space, spaces.Dict) else spaces.Dict({_REST: space})


def _counts(actions: Nest) -> list[int]:
    """Counts the choices of each branch."""
    ranges = [bounds(leaf) for leaf in leaves(actions) if not isinstance(leaf, spaces.Box)]
    return [int(b) - int(a) + 1 for low, high in ranges for a, b in zip(low.flat, high.flat, strict=True)]


def _match(mask: Nest, actions: Nest, path: Path = ()) -> Iterator[tuple[Path, list[int]]]:
    """Yields the leaves of `actions` that `mask` speaks of, each with the positions of its choices.

    The leaves of `mask` list the positions of their elements in the whole mask, flattened.
    """
    if isinstance(mask, dict) and isinstance(actions, dict):
        for key in mask.keys() & actions.keys():
            yield from _match(mask[key], actions[key], (*path, key))
    elif isinstance(mask, tuple) and isinstance(actions, tuple) and len(mask) == len(actions):
        for index, pair in enumerate(zip(mask, actions, strict=True)):
            yield from _match(*pair, (*path, index))
    else:
        positions = [position for leaf in leaves(mask) for position in leaf]
        sizes = {own: size for own, leaf in leaves_with_paths(actions, path) if (size := sum(_counts(leaf)))}
        if len(positions) != sum(sizes.values()):  # then it may be meant for just one of the parts
            sizes = {own: size for own, size in sizes.items() if size == len(positions)}
        if len(positions) == sum(sizes.values()):
            for own, size in sizes.items():
                yield own, positions[:size]
                positions = positions[size:]
