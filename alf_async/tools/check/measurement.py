"""What a preflight measured, what follows from it for other rates, and both in words."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.core.spaces import Array

MISSED_LIMIT = 0.01  # A rate holds while a smaller share of its ticks is missed.
COLUMNS = (
    "source",
    "sequence",
    "time",
    "missed_ticks",
    "lateness",
    "step_time",
    "env_step_time",
    "policy_time",
    "observation_age",
)
_INTERVAL_RANGE_SECONDS = (1e-6, 1e3)
_BISECTIONS = 14
_WIDTH = 79
_ENOUGH_TICKS = 300  # With no miss among them, the true share is under 1% with 95% confidence.
_SLOW_SHARE = 0.5  # This is a share of the interval.


@dataclass(frozen=True)
class Measurement:
    config: TrainerConfig
    steps: Rows  # It has the COLUMNS of each env step.
    seconds: float
    updates: int
    dropped_steps: int = 0
    envs_per_unroller: int = 1
    backend: str = "numpy"
    fallback_reason: str | None = None
    has_own_clock: bool = False
    stand_in: bool = False
    steps_without_action: int = 0

    @property
    def interval(self) -> float:
        return self.config.unroll.step_interval

    @cached_property
    def ticks(self) -> Rows:
        """Gives one unroller's after another's. Its envs share each tick, so the first stands for all."""
        ticks = self.steps[self.steps["source"] % self.envs_per_unroller == 0]
        return ticks[ticks["source"].argsort(kind="stable")]

    @property
    def missed(self) -> int:
        return int(self.ticks["missed_ticks"].sum())

    @property
    def due(self) -> int:
        return len(self.ticks) + self.missed

    @property
    def holds(self) -> bool:
        return self.missed < MISSED_LIMIT * self.due

    @cached_property
    def work(self) -> Array:
        return self.ticks["env_step_time"].astype(float) + self.ticks["policy_time"]

    @cached_property
    def hold_ups(self) -> Array:
        """Gives the part of each tick's lateness that the work of the tick before does not explain."""
        ticks = self.ticks
        overruns = (ticks["lateness"] + self.work - (1 + ticks["missed_ticks"]) * self.interval).clip(min=0)
        follows = (np.diff(ticks["source"]) == 0) & (np.diff(ticks["sequence"]) == 1)
        return (ticks["lateness"] - np.append(0, overruns[:-1] * follows)).clip(min=0)

    @cached_property
    def highest_rate(self) -> float:
        """It is in Hz, rounded down to two digits, and never at odds with the verdict on the conf's rate."""
        if self.holds and not self.config.async_unroll:
            return 1 / self.interval  # The updates between the ticks would need room too, and were not timed.
        shortest, longest = _INTERVAL_RANGE_SECONDS
        fails, holds = (shortest, self.interval) if self.holds else (self.interval, longest)
        for _ in range(_BISECTIONS):
            middle = math.sqrt(fails * holds)
            if missed_share(middle, self.work, self.hold_ups) < MISSED_LIMIT:
                holds = middle
            else:
                fails = middle
        unit = 10.0 ** (math.floor(math.log10(1 / holds)) - 1)
        return max(1 / holds // unit * unit, 1 / self.interval if self.holds else 0)


def missed_share(interval: float, work: Array, hold_ups: Array) -> float:
    """Plays ticks through by the pacer's rule: a late one skips the deadlines within half an interval."""
    missed, overrun = 0, 0.0
    for duration, hold_up in zip(work.tolist(), hold_ups.tolist(), strict=True):
        lateness = overrun + hold_up
        skipped = int(lateness / interval + 0.5)
        missed += skipped
        overrun = max(lateness + duration - (1 + skipped) * interval, 0.0)
    return missed / (missed + len(work))


def report(measured: Measurement) -> str:
    verdict = [textwrap.fill(line, _WIDTH) for line in _verdict(measured)]
    tips = [
        textwrap.fill(tip, _WIDTH, initial_indent="- ", subsequent_indent="  ") for tip in advice(measured)
    ]
    sections = [list(_table(measured)), verdict, *([["Advice", *tips]] if tips else [])]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def _table(measured: Measurement) -> Iterator[str]:
    ticks, interval = measured.ticks, measured.interval
    is_paced = interval and not measured.has_own_clock
    # A time of 0 is one that was not taken: no policy answers an episode's last step.
    lines = {
        "stand-in's step" if measured.stand_in else "env.step": ticks["env_step_time"],
        f"policy ({measured.backend.split()[-1]})": ticks["policy_time"][ticks["policy_time"] > 0],
        "idle": (interval - measured.work).clip(min=0) if is_paced else None,
        "lateness": ticks["lateness"] if is_paced else None,
        "step to step": ticks["step_time"][ticks["step_time"] > 0],
        "observation age": ticks["observation_age"],
    }
    title = f"A tick of {_time(interval)}" if interval else "A tick"
    yield f"{title:<24}{'median':>12}{'p99':>12}{'worst':>12}"
    for name, times in lines.items():
        if times is not None and len(times):
            figures = np.percentile(times, [50, 1, 0] if name == "idle" else [50, 99, 100])
            yield f"  {name:<22}" + "".join(f"{_time(figure):>12}" for figure in figures)


def _verdict(measured: Measurement) -> Iterator[str]:
    seconds, steps = measured.seconds, len(measured.steps)
    yield (
        f"{steps:,} steps in {seconds:,.1f} s: {steps / seconds:,.1f} steps/s, beside "
        f"{measured.updates / seconds:,.1f} updates/s. {measured.dropped_steps:,} steps dropped."
    )
    if measured.interval:
        yield (
            f"{1 / measured.interval:,.6g} Hz {'HOLDS' if measured.holds else 'DOES NOT HOLD'}: "
            f"{measured.missed:,} of {measured.due:,} ticks missed ({measured.missed / measured.due:.2%}; "
            f"it must be under {MISSED_LIMIT:.0%})."
        )
        if not measured.has_own_clock:
            yield _highest_rate(measured)
    elif measured.has_own_clock:
        yield (
            "The env keeps its own clock, and env.step includes its wait. Whether ticks were missed is "
            "unknown. To count them, set TrainerConfig.unroll_step_interval to the env's period."
        )
    else:
        envs = measured.envs_per_unroller * measured.config.unroll.num_unrollers
        ceiling = envs / measured.work.mean()
        yield f"No rate is set or judged. The env and the policy alone would allow {ceiling:,.0f} steps/s."
    if measured.config.unroll.is_in_background:
        yield (
            "The policy runs in the background, so the table has only the tick's share of its time, and the "
            f"observation's age shows the rest. {measured.steps_without_action:,} steps had no action."
        )
    if measured.stand_in:
        yield "A stand-in was stepped, so the time and the load of the env and its wrappers are left out."


def _highest_rate(measured: Measurement) -> str:
    rate = f"{measured.highest_rate:,.6g} Hz"
    if measured.holds and not measured.config.async_unroll:
        return f"Highest rate: at least {rate}. In sync mode, a higher one cannot be told from these ticks."
    return (
        f"Highest rate: about {rate}. It is an estimate: the measured times, played through the clock's "
        f"rule at that rate, miss under {MISSED_LIMIT:.0%}."
    )


def advice(measured: Measurement) -> Iterator[str]:
    if measured.interval and not measured.has_own_clock:
        yield from _clock_advice(measured)
    elif not measured.holds:
        env, policy = (_time(np.median(measured.ticks[name])) for name in ("env_step_time", "policy_time"))
        yield (
            f"The policy takes {policy} and env.step {env}, in a period of {_time(measured.interval)}. Use a "
            "smaller network or a slower env, or correct TrainerConfig.unroll_step_interval."
        )
    if measured.fallback_reason:
        yield (
            "The policy acts through torch, which costs more per step than NumPy, because "
            f"{measured.fallback_reason.rstrip('.')}."
        )
    if not measured.config.async_unroll and not (measured.interval and measured.holds):
        yield "In sync mode the env waits for every update. Set TrainerConfig.async_unroll = True."
    if measured.dropped_steps:
        yield (
            "The queue filled up, so steps were executed but never learned from. Raise "
            "TrainerConfig.unroll_queue_size or .max_unroll_length, or make an update shorter."
        )
    if not measured.updates:
        yield "No update ended during the measurement, so the load may not be typical. Raise --seconds."
    if measured.interval and measured.due < _ENOUGH_TICKS:
        yield (
            f"{measured.due:,} ticks are few to judge {MISSED_LIMIT:.0%} by. "
            f"Use --seconds {np.ceil(_ENOUGH_TICKS * measured.interval):.0f} or more."
        )


def _clock_advice(measured: Measurement) -> Iterator[str]:
    interval, config = measured.interval, measured.config
    env, policy = measured.ticks["env_step_time"], measured.ticks["policy_time"]
    nothing = np.zeros(len(env))

    def causes_misses(work: Array, hold_ups: Array = nothing) -> bool:
        return missed_share(interval, work, hold_ups) >= MISSED_LIMIT / 2

    def is_slow(times: Array) -> bool:
        return bool(np.percentile(times, 99) > _SLOW_SHARE * interval) or causes_misses(times)

    def takes(times: Array) -> str:
        median, p99 = np.percentile(times, [50, 99])
        return f"takes {_time(median)} (p99 {_time(p99)}) of a tick's {_time(interval)}"

    if is_slow(env) and not measured.stand_in:
        several = measured.envs_per_unroller > 1
        yield (
            f"env.step {takes(env)}. Read slow sensors in a thread, and let step take the newest "
            "value. If it waits for a clock of its own, set create_environment.has_own_clock = True."
            + " create_environment.env_processes = True steps the envs side by side."
            * several
        )
    if is_slow(policy):
        in_torch = measured.backend == "torch" and config.unroll.device == "cpu"
        yield (
            f"The policy {takes(policy)}. Use a smaller network or smaller images, or a GPU as "
            "TrainerConfig.unroll_device."
            + " A small one is faster in NumPy, for which it must be `traceable`." * in_torch
            + " Or hold the clock beside it, with TrainerConfig.unroll_inference = 'background'."
            * (not config.unroll.is_in_background)
        )
    if measured.holds:
        return
    # Work that fits as a rule and still overruns may have been interrupted by the machine.
    if config.async_unroll and (
        causes_misses(nothing, measured.hold_ups) or np.median(measured.work) < interval / 2
    ):
        yield _noise_advice(measured)
    yield f"Or ask for less: TrainerConfig.unroll_step_interval = {1 / measured.highest_rate:.3g}."


def _noise_advice(measured: Measurement) -> str:
    config = measured.config
    untried = {
        "TrainerConfig.unroll_cores, a core that nothing else uses": config.unroll.cores is None,
        "TrainerConfig.unroll_priority = 50": config.unroll.priority is None,
        "TrainerConfig.unroll_lock_memory = True": not config.unroll.lock_memory,
    }
    settings = "; ".join(setting for setting, unset in untried.items() if unset)
    worst = _time(measured.hold_ups.max())
    return (
        f"Ticks were held up by as much as {worst} outside env.step and the policy. Close other programs"
        + (f", and try {settings}." if settings else ", or use a machine with a real-time kernel.")
    )
