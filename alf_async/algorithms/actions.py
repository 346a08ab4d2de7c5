"""Between an env's actions and what the networks work with: values in [-1, 1], or indices."""

import logging
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves, leaves_with_paths, map_with_path, pick
from alf_async.core.spaces import NO_BOUND, Array, Space, bounds, space_nest
from alf_async.unroll.policy.masks import Legal

_logger = logging.getLogger("alf_async")

_LARGEST_SMALL_INTEGER = 2**16  # float32 computes up to here within a hundredth
_LOWEST_LOG_PROBABILITY = -1e3  # the padding's 0 * -inf would be NaN


def refuse_action_space(algorithm: str, space: Space) -> NoReturn:
    if isinstance(space, spaces.Box):
        fix = "Use XqcAlgorithm, SacAlgorithm, Td3Algorithm or PpoAlgorithm."
    elif is_discrete(space):
        fix = "Use XqcAlgorithm, DqnAlgorithm, SacAlgorithm or PpoAlgorithm."
    elif isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        fix = "Use XqcAlgorithm, SacAlgorithm or PpoAlgorithm."
    else:
        fix = "No built-in algorithm can. Wrap the env so that it takes a Box or a Discrete."
    raise ConfError(f"{algorithm} cannot act in the action space {space}. {fix}")


def is_discrete(space: Space) -> bool:
    """Tells whether it has choices, and nothing else."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return len(space) > 0 and all(map(is_discrete, leaves(space_nest(space, "action"))))
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _torch_dtype(space: Space) -> torch.dtype:
    if 0 in (space.shape or ()):
        raise ConfError(f"The action space {space} holds no values, so there is nothing to learn.")
    return torch.from_numpy(np.zeros(0, np.dtype(space.dtype).newbyteorder("="))).dtype


def exact_dtype(dtype: torch.dtype, low: Array, high: Array) -> torch.dtype:
    """Returns the floats in which to compute the actions of a Box: float32 unless they need more."""
    if dtype.is_floating_point:
        return torch.float64 if dtype is torch.float64 else torch.float32
    sizes = np.abs(np.array([low, high], np.float64))
    return torch.float32 if (sizes <= _LARGEST_SMALL_INTEGER).all() else torch.float64


class BoxActions(nn.Module):
    """Maps a Box to float32 [batch, size] in [-1, 1]. Elements with `low == high` are left out."""

    low: torch.Tensor
    high: torch.Tensor
    middle: torch.Tensor
    radius: torch.Tensor
    free: torch.Tensor  # [size]: the elements that can vary
    source: torch.Tensor  # [elements]: the reverse of `free`

    def __init__(self, space: spaces.Box, unbounded_range: float) -> None:
        super().__init__()
        self._space, self._dtype = space, _torch_dtype(space)
        low, high = (bound.ravel().astype(np.float64) for bound in bounds(space))
        no_low, no_high = low <= -NO_BOUND, high >= NO_BOUND
        self._unbounded = bool((no_low | no_high).any())
        low = np.where(no_low, np.maximum(low, np.minimum(high, 0) - unbounded_range), low)
        high = np.where(no_high, np.minimum(high, np.maximum(low, 0) + unbounded_range), high)
        varies = (high > low) if (high > low).any() else np.ones(low.size, bool)
        self.size = int(varies.sum())
        self._all_vary = bool(varies.all())

        exact = exact_dtype(self._dtype, low, high)
        constants = {
            "low": torch.tensor(low, dtype=exact),
            "high": torch.tensor(high, dtype=exact),
            "middle": torch.tensor((high + low) / 2, dtype=exact),
            "radius": torch.tensor((high - low) / 2, dtype=exact),
            "free": torch.tensor(np.flatnonzero(varies)),
            "source": torch.tensor(np.maximum(varies.cumsum() - 1, 0)),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def warn_if_unbounded(self, algorithm: str) -> None:
        if self._unbounded:
            _logger.warning(
                f"The action space {self._space} lacks bounds, so actions stay between {self.low.tolist()} "
                f"and {self.high.tolist()}. Bound the space, or set {algorithm}.unbounded_action_range."
            )

    def to_env(self, unit: torch.Tensor) -> torch.Tensor:
        """Values beyond [-1, 1] end on the bounds."""
        if not self._all_vary:
            unit = unit.index_select(1, self.source)
        action = torch.addcmul(self.middle, self.radius, unit.to(self.low.dtype)).clamp(self.low, self.high)
        if not self._dtype.is_floating_point:
            action = action.round()
        if len(self._space.shape) != 1:
            action = action.reshape(-1, *self._space.shape)
        return action if self._dtype is torch.float64 else action.to(self._dtype)  # A device may lack that.

    def from_env(self, action: torch.Tensor) -> torch.Tensor:
        offset = action.reshape(len(action), -1).to(self.low.dtype) - self.middle
        unit = (offset / self.radius.clamp(min=1e-30)).float()
        return unit if self._all_vary else unit.index_select(1, self.free)


class DiscreteActions(nn.Module):
    """Treats each element of a space of choices, nested or not, as a branch with its own choices.

    A network has `size` outputs, read as [branches, choices] with short branches padded. The value of an
    action is the sum over its branches, so the cost grows with their sum rather than their product.
    """

    start: torch.Tensor  # [branches]
    padding: torch.Tensor  # [branches, choices]: 0 for a real choice, else -inf
    uniform: torch.Tensor  # [branches, choices]: the probabilities of a random action

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._nest = space_nest(space, "action")
        self._leaves: dict[Path, tuple[slice, torch.dtype]] = {}  # each with its branches
        lows, highs, end = [], [], 0
        for path, leaf in leaves_with_paths(self._nest):
            start, end = end, end + math.prod(leaf.shape)
            self._leaves[path] = slice(start, end), _torch_dtype(leaf)
            lows.append(bounds(leaf)[0].ravel().astype(np.int64))
            highs.append(bounds(leaf)[1].ravel().astype(np.int64))
        low, high = torch.tensor(np.concatenate(lows)), torch.tensor(np.concatenate(highs))
        counts = high - low + 1
        real = torch.arange(int(counts.max())) < counts[:, None]
        self.size = real.numel()
        self._max_entropy = float(counts.log().sum())
        self._is_padded, self._is_shifted = not real.all(), bool(low.any())
        self.register_buffer("start", low, persistent=False)
        self.register_buffer("padding", real.log(), persistent=False)
        self.register_buffer("uniform", real / counts[:, None], persistent=False)

    def split(self, outputs: torch.Tensor) -> torch.Tensor:
        """Turns [..., size] into [..., branches, choices]."""
        return outputs.reshape(*outputs.shape[:-1], *self.padding.shape)

    def only_legal(self, scores: torch.Tensor, legal: Legal) -> torch.Tensor:
        """Gives the other choices a score of -inf, so that no method below picks or counts them."""
        return torch.where(legal, scores, -math.inf) if isinstance(legal, torch.Tensor) else scores

    def max_entropy(self, legal: Legal) -> torch.Tensor:
        """Returns the batch's mean entropy of a policy that picks among the legal choices at random."""
        if isinstance(legal, torch.Tensor):
            return legal.sum(2).log().sum(1).mean()
        return self.uniform.new_full((), self._max_entropy)

    def without_padding(self, scores: torch.Tensor) -> torch.Tensor:
        return scores + self.padding if self._is_padded else scores

    def best(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns the indices [batch, branches] of the highest of `scores` [batch, branches, choices]."""
        return self.without_padding(scores).argmax(-1)

    def sample(self, logits: torch.Tensor, draws: torch.Tensor | None = None) -> torch.Tensor:
        """Indices [batch, branches] drawn from the softmax of `logits`, by the Gumbel-max trick.

        `draws` are uniform in [0, 1), [batch, size]. By default they are fresh.
        """
        draws = torch.rand_like(logits) if draws is None else self.split(draws)
        # A draw of exactly 0 would make a real choice tie with the padding.
        return self.best(logits - draws.clamp(min=1e-20).log().neg().log())

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """The result is [batch, branches, choices], like `logits`, with -inf for the padding."""
        return self.without_padding(logits).log_softmax(-1)

    def entropy(self, log_probabilities: torch.Tensor, under: torch.Tensor | None = None) -> torch.Tensor:
        """Returns [batch], summed over the branches. Given `under`, it is the cross-entropy with those."""
        finite = log_probabilities.clamp(min=_LOWEST_LOG_PROBABILITY)
        return -((finite if under is None else under).exp() * finite).sum((-2, -1))

    def log_likelihood(self, logits: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Returns [batch]. An illegal choice, as a demonstration may hold, counts for nothing."""
        return self.value_of(self.log_probabilities(logits).masked_fill(logits == -math.inf, 0), indices)

    def value_of(self, values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Returns [..., batch] from `values` [..., batch, branches, choices] at [batch, branches]."""
        return values.gather(-1, indices.expand(values.shape[:-1]).unsqueeze(-1)).sum((-2, -1))

    def to_env(self, indices: torch.Tensor) -> Nest:
        values = indices + self.start if self._is_shifted else indices

        def leaf_action(path: Path, leaf: Space) -> torch.Tensor:
            branches, dtype = self._leaves[path]
            own = values[:, branches] if len(self._leaves) > 1 else values
            return own.reshape(-1, *(leaf.shape or ())).to(dtype)

        return map_with_path(leaf_action, self._nest)

    def from_env(self, action: Nest) -> torch.Tensor:
        parts = [pick(action, path) for path in self._leaves]
        return _side_by_side([part.reshape(len(part), -1).long() for part in parts]) - self.start


class FlatAction(NamedTuple):
    """A part that the space lacks is None."""

    unit: Any  # float32 [batch, size] in [-1, 1], for all the Boxes
    indices: Any  # [batch, branches], for all the choices


class MixedActions(nn.Module):
    """Maps any nest of Boxes and choices, such as an arm with a gripper, to a FlatAction."""

    def __init__(self, space: Space, unbounded_range: float, algorithm: str) -> None:
        super().__init__()
        if not (isinstance(space, spaces.Box | spaces.Dict | spaces.Tuple) or is_discrete(space)):
            refuse_action_space(algorithm, space)
        self._nest = space_nest(space, "action")
        if not (parts := dict(leaves_with_paths(self._nest))):
            refuse_action_space(algorithm, space)
        self._choice_paths = [path for path, leaf in parts.items() if is_discrete(leaf)]
        self._boxes = {
            path: BoxActions(leaf, unbounded_range) for path, leaf in parts.items() if not is_discrete(leaf)
        }
        self.boxes = nn.ModuleList(self._boxes.values())
        self.size = sum(box.size for box in self._boxes.values())  # of the continuous part
        choices = spaces.Tuple(parts[path] for path in self._choice_paths)
        self.choices = DiscreteActions(choices) if self._choice_paths else None
        self.num_choices = self.choices.size if self.choices else 0  # with the padding

    def warn_if_unbounded(self, algorithm: str) -> None:
        for box in self._boxes.values():
            box.warn_if_unbounded(algorithm)

    def to_env(self, action: FlatAction) -> Nest:
        chosen = self.choices.to_env(action.indices) if self.choices else ()
        parts, start = dict(zip(self._choice_paths, chosen, strict=True)), 0
        for path, box in self._boxes.items():
            parts[path] = box.to_env(action.unit[:, start : start + box.size] if path else action.unit)
            start += box.size
        return map_with_path(lambda path, _: parts[path], self._nest)

    def from_env(self, action: Nest) -> FlatAction:
        units = [box.from_env(pick(action, path)) for path, box in self._boxes.items()]
        chosen = tuple(pick(action, path) for path in self._choice_paths)
        return FlatAction(
            _side_by_side(units) if units else None, self.choices.from_env(chosen) if self.choices else None
        )


def _side_by_side(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
