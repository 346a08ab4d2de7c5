"""Between an env's actions and what the off-policy networks work with: values in [-1, 1], or indices."""

import logging
from typing import NoReturn

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space, bounds

_logger = logging.getLogger("alf_async")

_NO_BOUND = 1e9  # envs also write "no limit" as the largest value of their dtype
_LOWEST_LOG_PROBABILITY = -1e3  # the padding's 0 * -inf would be NaN


def refuse_action_space(algorithm: str, space: Space) -> NoReturn:
    if isinstance(space, spaces.Box):
        fix = "Use XqcAlgorithm, SacAlgorithm, Td3Algorithm or PpoAlgorithm."
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        fix = "Use DqnAlgorithm, SacAlgorithm or PpoAlgorithm."
    elif isinstance(space, spaces.MultiBinary | spaces.Dict | spaces.Tuple):
        fix = "Use PpoAlgorithm."
    else:
        fix = "No built-in algorithm can. Wrap the env so that it takes a Box or a Discrete."
    raise ConfError(f"{algorithm} cannot act in the action space {space}. {fix}")


def _torch_dtype(space: Space) -> torch.dtype:
    if 0 in (space.shape or ()):
        raise ConfError(f"The action space {space} holds no values, so there is nothing to learn.")
    return torch.from_numpy(np.zeros(0, np.dtype(space.dtype).newbyteorder("="))).dtype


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
        no_low, no_high = low <= -_NO_BOUND, high >= _NO_BOUND
        self._unbounded = bool((no_low | no_high).any())
        low = np.where(no_low, np.maximum(low, np.minimum(high, 0) - unbounded_range), low)
        high = np.where(no_high, np.minimum(high, np.maximum(low, 0) + unbounded_range), high)
        varies = (high > low) if (high > low).any() else np.ones(low.size, bool)
        self.size = int(varies.sum())
        self._all_vary = bool(varies.all())

        exact = torch.float32 if self._dtype in (torch.float16, torch.float32) else torch.float64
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
        return action.to(self._dtype)

    def from_env(self, action: torch.Tensor) -> torch.Tensor:
        offset = action.reshape(len(action), -1).to(self.low.dtype) - self.middle
        unit = (offset / self.radius.clamp(min=1e-30)).float()
        return unit if self._all_vary else unit.index_select(1, self.free)


class DiscreteActions(nn.Module):
    """Treats each element of a Discrete or MultiDiscrete as a branch with its own choices.

    A network has `size` outputs, read as [branches, choices] with short branches padded. The value of an
    action is the sum over its branches, so the cost grows with their sum rather than their product.
    """

    start: torch.Tensor  # [branches]
    padding: torch.Tensor  # [branches, choices]: 0 for a real choice, else -inf
    uniform: torch.Tensor  # [branches, choices]: the probabilities of a random action

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._shape, self._dtype = space.shape or (), _torch_dtype(space)
        low, high = (torch.tensor(bound.ravel().astype(np.int64)) for bound in bounds(space))
        counts = high - low + 1
        real = torch.arange(int(counts.max())) < counts[:, None]
        self.size = real.numel()
        self.max_entropy = float(counts.log().sum())
        self._is_padded, self._is_shifted = not real.all(), bool(low.any())
        self.register_buffer("start", low, persistent=False)
        self.register_buffer("padding", real.log(), persistent=False)
        self.register_buffer("uniform", real / counts[:, None], persistent=False)

    def split(self, outputs: torch.Tensor) -> torch.Tensor:
        """[..., size] to [..., branches, choices]."""
        return outputs.reshape(*outputs.shape[:-1], *self.padding.shape)

    def without_padding(self, scores: torch.Tensor) -> torch.Tensor:
        return scores + self.padding if self._is_padded else scores

    def best(self, scores: torch.Tensor) -> torch.Tensor:
        """The indices [batch, branches] of the highest of `scores` [batch, branches, choices]."""
        return self.without_padding(scores).argmax(-1)

    def sample(self, logits: torch.Tensor) -> torch.Tensor:
        """Indices [batch, branches] drawn from the softmax of `logits`, by the Gumbel-max trick."""
        # A draw of exactly 0 would make a real choice tie with the padding.
        return self.best(logits - torch.rand_like(logits).clamp(min=1e-20).log().neg().log())

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """[batch, branches, choices], like `logits`, with -inf for the padding."""
        return self.without_padding(logits).log_softmax(-1)

    def entropy(self, log_probabilities: torch.Tensor) -> torch.Tensor:
        """[batch], summed over the branches."""
        finite = log_probabilities.clamp(min=_LOWEST_LOG_PROBABILITY)
        return -(finite.exp() * finite).sum((-2, -1))

    def cross_entropy(self, logits: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """A scalar, for actions that the env took."""
        return -self.value_of(self.log_probabilities(logits), self.from_env(action)).mean()

    def value_of(self, values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """[..., batch] from `values` [..., batch, branches, choices] and `indices` [batch, branches]."""
        return values.gather(-1, indices.expand(values.shape[:-1]).unsqueeze(-1)).sum((-2, -1))

    def to_env(self, indices: torch.Tensor) -> torch.Tensor:
        action = indices + self.start if self._is_shifted else indices
        return action.reshape(-1, *self._shape).to(self._dtype)

    def from_env(self, action: torch.Tensor) -> torch.Tensor:
        return action.reshape(len(action), -1).long() - self.start
