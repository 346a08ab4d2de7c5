"""Says in plain words whether a run's clock held, by the rule of `python -m alf_async.check`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from alf_async.tools.check.measurement import MISSED_LIMIT
from alf_async.tools.report.drawing import counted, number, percent, short_time
from alf_async.tools.report.history import RATE_ASKED
from alf_async.tools.report.run import ReportedRun


class Verdict(NamedTuple):
    outcome: Literal["held", "missed", "unjudged"]
    headline: str
    reasons: list[str]


def judge(run: ReportedRun) -> Verdict:
    if not run.steps:
        return Verdict("unjudged", "No step was taken, so there is no clock to judge.", [])
    if "rate_asked" not in run.summary and not run.history.launches:
        return Verdict("unjudged", "The clock cannot be judged: the rate asked for is not on record.", [])
    if not run.rate_asked and run.has_own_clock:
        rate = [f"It was stepped at {number(run.rate)} Hz."] if run.rate else []
        fix = "To count missed ticks, set TrainerConfig.unroll_step_interval to the env's period."
        return Verdict(
            "unjudged", "The env has its own clock, whose period is unknown.", [*rate, fix, _drops(run)]
        )
    if not run.rate_asked:
        speed = [f"It made {number(run.steps / run.seconds)} steps a second."] if run.seconds else []
        return Verdict("unjudged", "The env ran free, so no tick could be missed.", [*speed, _drops(run)])

    share, stragglers = run.missed_ticks / run.ticks_due, _stragglers(run)
    holds = share < MISSED_LIMIT and not stragglers
    is_live = run.status in ("running", "paused")
    verb = (
        ("is holding" if is_live else "held") if holds else ("is not holding" if is_live else "did not hold")
    )
    reasons = [
        f"{run.missed_ticks:,} of {counted(run.ticks_due, 'tick')} missed ({percent(share)}; "
        f"the limit is {percent(MISSED_LIMIT)}).",
        *stragglers,
        *_lateness(run),
        _drops(run),
        *_slow_policy(run),
        *([] if holds else _causes(run, 1 / run.rate_asked)),
    ]
    if len(rates := np.unique(run.history[RATE_ASKED].values)) > 1:
        reasons.append(f"Its launches asked for {' and '.join(map(number, rates))} Hz, and count together.")
    return Verdict("held" if holds else "missed", f"The {run.rate_asked:,.6g} Hz clock {verb}.", reasons)


def _stragglers(run: ReportedRun) -> list[str]:
    """Names the worst unroller if it is over the limit, since good ones could hide it in the total."""
    ticks, missed = run.rows.ticks_of, run.rows.missed_of
    shares = {source: missed[source] / (missed[source] + count) for source, count in ticks.items()}
    if len(shares) < 2 or max(shares.values()) < MISSED_LIMIT:
        return []
    source = max(shares, key=shares.__getitem__)
    return [f"The worst unroller, that of source {source}, missed {percent(shares[source])} of its ticks."]


def _lateness(run: ReportedRun) -> Iterator[str]:
    if lateness := run.lateness:
        yield (
            f"99% of the ticks began within {short_time(lateness.quantile(0.99))} of their deadline, and the "
            f"worst was {short_time(lateness.worst)} late."
        )


def _drops(run: ReportedRun) -> str:
    if not run.dropped_steps:
        return "No step was dropped."
    return (
        f"{counted(run.dropped_steps, 'step')} ({percent(run.dropped_steps / run.steps)}) never reached the "
        "trainer, because the queue was full or an unroller failed."
    )


def _slow_policy(run: ReportedRun) -> Iterator[str]:
    if (count := run.summary_number("steps_without_action")) is not None:
        ages = run.rows.durations["observation_age"]
        age = f", from observations that were {short_time(ages.quantile(0.5))} old as a rule" if ages else ""
        yield (
            f"The policy acted in the background{age}. In the last launch, {counted(int(count), 'step')} "
            "had no action in hand."
        )


def _causes(run: ReportedRun, interval: float) -> Iterator[str]:
    times = {"env.step": run.rows.durations["env_step_time"], "The policy": run.rows.durations["policy_time"]}
    slow = {name: each.quantile(0.99) for name, each in times.items() if each}
    # The step of an env with its own clock may include the wait for that clock.
    limits = {"env.step": interval * (1.5 if run.has_own_clock else 0.5)}
    slow = {name: seconds for name, seconds in slow.items() if seconds > limits.get(name, interval / 2)}
    for name, seconds in slow.items():
        yield f"{name} takes {short_time(seconds)} (p99) of a tick's {short_time(interval)}."
    if run.conf and run.settings.get("TrainerConfig.async_unroll", "False") == "False":
        yield "In sync mode the env waits for every update. Set TrainerConfig.async_unroll = True."
    else:
        if all(times.values()) and not slow:
            yield "Neither env.step nor the policy is slow as a rule, so look for other load on the machine."
        yield "python -m alf_async.check tells which rate this machine can hold."
