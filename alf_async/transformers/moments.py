"""Running statistics of readings and rewards, which a glitch or a change of units does not spoil."""

import heapq
import math
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from alf_async.transformers.clocks import ClockFinder
from alf_async.unroll.policy.devices import narrow
from alf_async.unroll.policy.upgrading import Upgradable

UNBOUNDED = torch.finfo(torch.float32).max  # finite, since weights are checked for that

Ranges: TypeAlias = Literal["all", "closed", "none"]

# Readings.
_PIECE, _FIRST_STEPS = 100, 1000  # the first steps are judged anew with each piece, and within the first
_FAR, _COUNTED = 10.0, 4.0  # a value beyond the first many deviations counts as if it lay at the second
_GROWTH, _LEAK = 1.2, 0.998  # of how much a far value counts: with each that differs, and with each step
_OPENING_STEPS, _OPENING_DEVIATIONS = 1000, 0.3  # in so many steps a range gains its width and that much
_ROUNDED_ZERO = 1e-13  # a reading below this, and below this share of the largest one, is a rounded 0
_FINE = 1e-4  # of a reading's size: under such a deviation, float32 would show in its score

# Rewards.
_STRETCH, _STRETCHES = 25, 3  # a size is believed once it has come in so many stretches of so many steps
_WILD = 4.0  # times the believed size
_EVIDENCE_STEPS, _SHRUNK = 200, 20.0  # after these steps, returns so many times smaller are in other units


class RunningMoments(nn.Module):
    """Keeps each element's mean and variance in float64, since late steps move them very little.

    On a device that lacks it they have been made float32, so the code goes by their dtype.
    """

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: torch.Tensor) -> None:
        """Merges in the moments of a batch (Chan et al. 1979)."""
        variance, mean = torch.var_mean(values.to(self.mean.dtype), dim=0, correction=0)
        self.count += len(values)
        share, shift = len(values) / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)


class ReadingMoments(RunningMoments, Upgradable):
    """It also has the range that each reading has covered, outside which a network has learned nothing.

    A value that lies far out counts for little, unless such values keep coming and differ from each other.
    That tells a part that begins to move from a sensor that repeats its error code.

    A reading that only ever rises or only falls, such as a clock, never comes back to what was learned of it.
    Its range stays closed, as a constant's is. So does that of a 0 with a simulator's rounding errors.
    """

    low: torch.Tensor
    high: torch.Tensor
    _allowance: torch.Tensor  # how far from the mean a far value may count
    _last_far: torch.Tensor
    _wanted: torch.Tensor  # [2, ...]: the low and high towards which a settled range opens
    _is_slow: torch.Tensor  # whether each range is one of those
    _origin: torch.Tensor | None  # Only `fix_in_float32` sets this and the next.
    _from_origin: torch.Tensor  # [3, ...]: the mean, low and high

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("low", torch.full_like(self.mean, -UNBOUNDED))
        self.register_buffer("high", torch.full_like(self.mean, UNBOUNDED))
        for name in ("_allowance", "_last_far"):
            self.register_buffer(name, torch.zeros_like(self.mean), persistent=False)
        self.register_buffer("_wanted", self.mean.new_zeros(2, *shape), persistent=False)
        self.register_buffer("_is_slow", torch.zeros(shape, dtype=torch.bool), persistent=False)
        self.register_buffer("_origin", None, persistent=False)
        self._first: list[torch.Tensor] | None = []  # kept, since only later steps can show one to be wild
        self._clocks = ClockFinder(shape)
        self._is_settled = self._is_opening = False
        self._in_range_steps = 0
        self.register_load_state_dict_post_hook(ReadingMoments._after_loading)

    def scores(self, values: torch.Tensor, deviation: torch.Tensor, most: float) -> torch.Tensor:
        """Returns float32. A value outside the range is taken for its edge, so a constant always gives 0."""
        mean, low, high = self.mean, self.low, self.high
        if self._origin is not None:
            is_exact = self._is_too_fine and values.dtype in (torch.float64, torch.int32, torch.int64)
            values = (values.double() if is_exact else values.float()) - self._origin
            mean, low, high = self._from_origin.unbind()
        centre = mean.maximum(low).minimum(high)
        # All but the last line depends on the weights alone, so a fast runner computes it once for each swap.
        lowest = ((low - centre) / deviation).clamp(min=-most)
        highest = ((high - centre) / deviation).clamp(max=most)
        return ((values.to(centre.dtype) - centre) / deviation).maximum(lowest).minimum(highest).float()

    def fix_in_float32(self) -> None:
        """From here on it only gives scores. They keep their digits, since they count from near the mean."""
        self._origin = self.mean.float()
        from_origin = torch.stack([self.mean, self.low, self.high]) - self._origin
        self.register_buffer("_from_origin", from_origin, persistent=False)
        is_fine = self.variance.sqrt() < _FINE * self.mean.abs()
        self._is_too_fine = bool((is_fine & (self.low < self.high)).any())
        narrow(self)

    def settle(self, which: Ranges) -> None:
        """Once a network relies on a range, it opens only as fast as the network can learn what is new."""
        if self.count:
            self._first = None
        self._is_settled, self._is_opening = which != "none" and bool(self.count), False
        self._is_slow.copy_(self._is_settled & (self._is_slow | (self.low == self.high) | (which == "all")))

    def update(self, values: torch.Tensor) -> None:
        values = values.to(self.mean.dtype, copy=True)
        self._clocks.add(values)
        if self._first is not None:
            self._first.append(values)
            before, count = int(self.count), int(self.count) + len(values)
            if before < _PIECE or before // _PIECE < count // _PIECE:
                values = torch.cat(self._first)
                self._first = [values] if count < _FIRST_STEPS else None
                self._refit(values)
                return
        for piece in values.split(_PIECE):
            self._follow(piece)

    def _refit(self, values: torch.Tensor) -> None:
        counted = shown = values
        if spare := len(values) // 10:  # at each end, and so many may be wild
            ordered = values.sort(0).values
            variance, mean = torch.var_mean(values.clamp(ordered[spare], ordered[-1 - spare]), dim=0)
            self._allowance.zero_()
            counted, shown = self._tame(
                values, mean, variance.sqrt(), torch.ones_like(values, dtype=torch.bool)
            )
        self.count.zero_()
        self.mean.zero_()
        super().update(counted)
        self._set_range(shown.amin(0), shown.amax(0))

    def _follow(self, values: torch.Tensor) -> None:
        is_outside = (values < self.low) | (values > self.high)
        if not (self._is_opening or is_outside.any()):
            self._in_range_steps += len(values)
            super().update(values)
            return
        counted, shown = self._tame(values, self.mean, self.variance.sqrt(), is_outside)
        super().update(counted)
        lowest, highest = shown.amin(0).minimum(self.low), shown.amax(0).maximum(self.high)
        if self._is_settled:
            lowest, highest = self._opened(lowest, highest, len(values))
        self._set_range(lowest, highest)

    def _set_range(self, low: torch.Tensor, high: torch.Tensor) -> None:
        sizes = low.abs().maximum(high.abs())
        is_closed = self._clocks.is_clock | (sizes < _ROUNDED_ZERO * sizes.max().clamp(max=1))
        if self._is_settled:
            low, high = self.low.where(is_closed, low), self.high.where(is_closed, high)
        elif self.count >= _PIECE:  # fewer steps may be those of one short demonstration
            low, high = self.mean.where(is_closed, low), self.mean.where(is_closed, high)
        self.low.copy_(low)
        self.high.copy_(high)

    def _tame(
        self, values: torch.Tensor, mean: torch.Tensor, deviation: torch.Tensor, is_outside: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the values as they count for the moments, and as they count for the range."""
        sizes = (values - mean).abs()
        is_far = is_outside & (sizes > _FAR * deviation)
        steps, self._in_range_steps = self._in_range_steps + len(values), 0
        kept = self._allowance * torch.where(deviation > 0, _LEAK**steps, 1.0)
        if not is_far.any():
            self._allowance.copy_(kept)
            return values, values
        far = torch.cat([values.where(is_far, self._last_far), self._last_far[None]])
        distinct = far.sort(0).values.diff(dim=0).count_nonzero(0)
        (largest, second), places = torch.cat([sizes * is_far, kept[None]]).topk(2, dim=0)
        self._last_far.copy_(far.gather(0, places[:1])[0])
        grown = kept.maximum(_COUNTED * deviation) * _GROWTH ** distinct.to(kept.dtype)
        # A constant has no deviation to judge by, so it takes a second departure to bear out the first.
        most = torch.where(deviation > 0, grown.minimum(largest), second)
        self._allowance.copy_(torch.where(most > 0, most, largest))
        counted, shown = (
            values.clamp(mean - size, mean + size).where(is_far, values)
            for size in (most, most.maximum(_FAR * deviation))
        )
        return counted, shown

    def _opened(self, lowest: torch.Tensor, highest: torch.Tensor, steps: int) -> tuple[torch.Tensor, ...]:
        """Returns the range after these steps. One value outside keeps it opening for a piece at most."""
        if not self._is_opening:
            self._wanted.copy_(torch.stack([self.low, self.high]))
        length = (3 * self.count).clamp(max=_OPENING_STEPS)  # few steps have taught little
        pace = (self.high - self.low + _OPENING_DEVIATIONS * self.variance.sqrt()) / length
        wanted_low = self._wanted[0].clamp_(max=lowest.maximum(self.low - _PIECE * pace))
        wanted_high = self._wanted[1].clamp_(min=highest.minimum(self.high + _PIECE * pace))
        low, high = wanted_low.maximum(self.low - steps * pace), wanted_high.minimum(self.high + steps * pace)
        self._is_opening = bool((self._is_slow & ((wanted_low < low) | (high < wanted_high))).any())
        return low.where(self._is_slow, lowest), high.where(self._is_slow, highest)

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        if f"{prefix}mean" in stored and f"{prefix}low" not in stored:
            count, mean, variance = (stored[prefix + name] for name in ("count", "mean", "variance"))
            # None of the values can have lain further out (Samuelson 1968).
            reach = (count * variance).sqrt() if count else UNBOUNDED
            stored |= {f"{prefix}low": mean - reach, f"{prefix}high": mean + reach}

    def _after_loading(self, _: Any) -> None:
        self._first = None
        if (self.high == UNBOUNDED).all():  # also if only the count fitted, of another run's statistics
            self.count.zero_()
            self._first = []
        self._allowance.zero_()
        # A range that is closed although the reading has varied is a clock's.
        self._clocks.start_from((self.low == self.high) & (self.variance > 0))
        self.settle("all")


def settle_ranges(module: nn.Module, which: Ranges) -> None:
    for each in module.modules():
        if isinstance(each, ReadingMoments):
            each.settle(which)


class RewardPeaks:
    """Tells a reward that is far larger than any other, such as a glitch, from a bonus that comes again."""

    def __init__(self) -> None:
        self.believed = 0.0  # the size of the largest reward that is not wild
        self._peaks: list[float] = []  # those of the stretches with the largest rewards
        self._peak, self._steps = 0.0, 0  # of the stretch that is under way

    def tame(self, rewards: list[float]) -> list[float]:
        """Puts the believed size in place of a wild one. The first that is not 0 has to be believed."""
        for start in range(-self._steps, len(rewards), _STRETCH):
            stretch = rewards[max(start, 0) : start + _STRETCH]
            self._peak, self._steps = max([self._peak, *map(abs, stretch)]), self._steps + len(stretch)
            peaks = heapq.nlargest(_STRETCHES, filter(None, [*self._peaks, self._peak]))
            if self._steps == _STRETCH:
                self._peaks, self._peak, self._steps = peaks, 0.0, 0
            self.believed = next((peak for peak in peaks if peak <= _WILD * peaks[-1]), 0.0)
        most = self.believed
        return [each if abs(each) <= most else math.copysign(most, each) for each in rewards]


class RewardMoments(RunningMoments, Upgradable):
    """These are of the discounted return without wild rewards, or with a `gamma` of 0 of the reward.

    The return runs on through a time limit, as a value does, and starts anew after a termination.
    It is also summed over this launch's steps alone. That takes the place of what a checkpoint brought, if
    the rewards turn out to have become much smaller.
    """

    largest: torch.Tensor

    def __init__(self, gamma: float = 0.0) -> None:
        super().__init__(())
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))
        self._gamma, self._peaks = gamma, RewardPeaks()
        self._running: dict[int, float] = {}  # by source
        self._steps, self._sum, self._squares, self._largest = 0, 0.0, 0.0, 0.0  # of this launch
        self._is_loaded = self._is_replaced = False
        self.register_load_state_dict_post_hook(RewardMoments._after_loading)

    def update(
        self, values: torch.Tensor, discount: torch.Tensor | None = None, source: torch.Tensor | None = None
    ) -> None:
        returns = self._returns(values, discount, source)
        super().update(self.largest.new_tensor(returns))
        self.largest.clamp_(min=max(map(abs, returns)))
        self._note(returns)

    def recall(self, reward: torch.Tensor, discount: torch.Tensor, source: torch.Tensor | None) -> None:
        """Takes the steps from before a resume. They are counted already, but may have new rewards."""
        self._note(self._returns(reward, discount, source))
        if self._is_replaced:
            self._take_this_launchs()

    def _returns(self, reward: torch.Tensor, discount: Any, source: Any) -> list[float]:
        believed, rewards = self._peaks.believed, self._peaks.tame(reward.tolist())
        if believed > _WILD * self._peaks.believed:
            self._shrink(self._peaks.believed / believed)
        if not self._gamma:
            return rewards
        returns = []
        for earned, goes_on, env in zip(rewards, discount.tolist(), source.tolist(), strict=True):
            returns.append(earned + self._gamma * self._running.get(env, 0.0))
            self._running[env] = goes_on * returns[-1]
        return returns

    def _shrink(self, factor: float) -> None:
        """The first reward has turned out to be wild."""
        self._running = {env: factor * value for env, value in self._running.items()}
        self._sum, self._largest = factor * self._sum, factor * self._largest
        self._squares *= factor**2
        if not self._is_loaded:
            self._take_this_launchs()

    def _note(self, returns: list[float]) -> None:
        self._steps += len(returns)
        self._sum += sum(returns)
        self._squares += sum(each * each for each in returns)
        self._largest = max([self._largest, *map(abs, returns)])
        if self._steps >= _EVIDENCE_STEPS and 0 < _SHRUNK * self._largest < float(self.largest):
            self._take_this_launchs()

    def _take_this_launchs(self) -> None:
        self.count.fill_(self._steps)
        self.mean.fill_(mean := self._sum / self._steps)
        self.variance.fill_(max(self._squares / self._steps - mean**2, 0))
        self.largest.fill_(self._largest)
        self._is_loaded, self._is_replaced = False, True

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        if f"{prefix}mean" in stored:
            count, mean, variance = (stored[prefix + name] for name in ("count", "mean", "variance"))
            stored.setdefault(f"{prefix}largest", (variance + mean.square()).sqrt() * (count > 0))

    def _after_loading(self, _: Any) -> None:
        self._is_loaded, self._is_replaced = bool(self.count), False
