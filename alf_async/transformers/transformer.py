"""The base class of data transformers, and help for those that treat each leaf on its own."""

from collections.abc import Callable, Sequence

import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths
from alf_async.core.spaces import Array, Features, Space, StackedImage, space_nest
from alf_async.core.validation import nearest

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class DataTransformer(nn.Module):
    """Changes nothing. Subclasses override what they need, and keep what they learn in buffers.

    Replay holds raw steps and transforms them each time they are sampled, so the `transform_` methods
    must depend only on their argument and the buffers, and must not write into either.
    """

    # How many earlier observations `transform_observation` needs beside the current one.
    history: int = 0

    # How many of the latest actions it needs. If any, what it gets in place of an observation is the pair
    # (observation, actions), whose actions are [batch, num_actions, ...], oldest first.
    num_actions: int = 0

    # True promises that the `transform_` methods are pure tensor code, as `Policy.traceable` does.
    traceable: bool = False

    def __init__(self, observation_space: Space) -> None:
        """A subclass that changes the observation passes on the space of its output.

        One that has a parameter named `action_space` is given the env's.
        """
        super().__init__()
        self.observation_space = observation_space

    def transform_observation(self, observation: Nest) -> Nest:
        """Leaves are [batch, ...]. With history they come in as [batch, history + 1, ...], oldest first."""
        return observation

    def transform_reward(self, reward: torch.Tensor) -> torch.Tensor:
        """Maps each element of `reward`, which may have any shape."""
        return reward

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        """Sees each new env step once, in the trainer, in the form that the `transform_` methods get."""


def map_space(function: Callable[[Path, Space], Space], space: Space, path: Path = ()) -> Space:
    """Replaces each leaf space. Dicts keep their order, which gymnasium would otherwise sort."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, map_space(function, child, (*path, key))) for key, child in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map_space(function, child, (*path, i)) for i, child in enumerate(space))
    return function(path, space)


def space_like(leaf: Space, low: Array, high: Array) -> Space:
    """Makes a space of the same kind as `leaf`, with these bounds. A Discrete becomes a MultiDiscrete."""
    if isinstance(leaf, StackedImage) and low.shape == leaf.shape:
        return StackedImage(low, high, leaf.channels_last, leaf.is_guess)
    if isinstance(leaf, spaces.Box):
        return (Features if isinstance(leaf, Features) else spaces.Box)(low, high, dtype=low.dtype.type)
    if isinstance(leaf, spaces.MultiBinary):
        return spaces.MultiBinary(low.shape)
    return spaces.MultiDiscrete(high - low + 1, dtype=low.dtype.type, start=low)


def select_leaves(space: Space, fields: Sequence[str] | None, owner: str) -> dict[Path, Space]:
    """Returns the leaves at or under the entries named in `fields`, as in "arm/q"; None selects all."""
    leaves = dict(leaves_with_paths(space_nest(space, "observation")))
    if fields is None:
        return leaves
    names = {path: ["/".join(map(str, path[: end + 1])) for end in range(len(path))] for path in leaves}
    known = sorted({name for path in leaves for name in names[path]})
    for field in fields:
        if field not in known:
            raise ConfError(
                f"{owner}.fields names {field!r}, but the observation's entries are {known}."
                + nearest(field, known)
            )
    return {path: leaf for path, leaf in leaves.items() if set(names[path]) & set(fields)}


def where(condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Is `torch.where` for every dtype of a space, as torch's support of wide unsigned integers is patchy."""
    if chosen.dtype in _WIDE_UNSIGNED:
        return torch.where(condition, chosen.long(), other.long()).to(chosen.dtype)
    return torch.where(condition, chosen, other)
