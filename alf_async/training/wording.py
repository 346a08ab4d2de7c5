"""Puts a run's figures into words, for the status display and for the summary at its end."""

import math
from typing import Any

from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.outcome import Outcome, describe, is_worth_telling


def pace(options: UnrollOptions) -> str:
    rate = f"{1 / options.step_interval:,.6g} Hz" if options.step_interval else None
    if options.has_own_clock:
        return f"expecting {rate} of the env's own clock" if rate else "on the env's own clock"
    return rate or "unpaced"


def status_cells(figures: dict[str, Any], is_paused: bool) -> dict[str, str]:
    """Returns the text of each figure that the display shows for this run, by its label."""
    if pretraining_fraction(figures) is not None:
        return {"pretraining": f"{figures['pretrained']:,} of {figures['pretrain_updates']:,} updates"}
    paced, goal = figures["rate_asked"] is not None, figures["num_env_steps"]
    cells = {
        "steps": f"{figures['env_steps']:,}" + (f" of {goal:,}" if goal else ""),
        "return": _number(figures["mean_return"], ",.1f"),
        **({} if (rate := figures.get("success_rate")) is None else {"success": f"{rate:.0%}"}),
        **_base_cells(figures),
        **safeguard_counts(figures),
        **{f"return of {name}": _number(mean, ",.1f") for name, mean in _several_returns(figures).items()},
        "updates/s": _number(figures["updates_per_second"], ",.0f"),
        "policy lag": _number(figures["policy_lag"], ".1f"),
        "time left": duration(figures["seconds_left"]),
        "rate": _rate(figures),
        "p99 lateness": _microseconds(figures["lateness_p99"]),
        "missed ticks": _number(figures["missed_ticks"], ","),
        "dropped": f"{figures['dropped_steps']:,}",
        "queue": f"{figures['queue_size']:,} of {figures['queue_capacity']:,}",
    }
    if is_paused:
        cells["rate"], cells["time left"] = "paused", "-"
    if figures.get("is_collection"):
        del cells["updates/s"], cells["policy lag"]
    if not paced:
        del cells["missed ticks"]
    if not paced or figures["has_own_clock"]:
        del cells["p99 lateness"]
    if figures.get("steps_without_action") is not None:
        cells["no action"] = f"{figures['steps_without_action']:,}"
    if figures["eval_return"] is not None:
        cells["greedy return"] = _number(figures["eval_return"], ",.1f")
    return cells


def pretraining_fraction(figures: dict[str, Any]) -> float | None:
    """Returns the share of pretraining that is done, or None unless pretraining is under way."""
    done, wanted = figures.get("pretrained", 0), figures.get("pretrain_updates", 0)
    return done / wanted if done < wanted and not figures["env_steps"] else None


def _several_returns(figures: dict[str, Any]) -> dict[str, float]:
    returns = figures.get("policy_returns", {})
    return returns if len(returns) > 1 else {}


def _base_cells(figures: dict[str, Any]) -> dict[str, str]:
    if "base_return" not in figures:
        return {}
    share = figures["residual_share"]
    return {
        "base's return": _number(figures["base_return"], ",.1f"),
        "correction": f"{share:.0%} in use"
        if share
        else "withdrawn"
        if figures["residual_cuts"]
        else "none yet",
    }


def safeguard_counts(figures: dict[str, Any]) -> dict[str, str]:
    counts = (
        {"handovers": figures["handovers"]} if figures.get("has_fallback") or figures.get("handovers") else {}
    )
    counts |= {f"violations of {key}": count for key, count in figures.get("violations", {}).items()}
    return {label: f"{count:,}" for label, count in counts.items()}


def status_line(figures: dict[str, Any], is_paused: bool) -> str:
    return " | ".join(f"{label} {value}" for label, value in status_cells(figures, is_paused).items())


def closing_summary(
    figures: dict[str, Any], outcomes: list[Outcome], is_real_time: bool, is_resumed: bool
) -> str:
    since = " since the resume" if is_resumed else ""  # It marks figures that no checkpoint keeps.
    took, mean_return = duration(figures["seconds"]), _number(figures["mean_return"], ",.1f")
    episodes = figures["episodes"]
    lines = {
        "Steps": f"{figures['env_steps']:,} in {took}, {figures['dropped_steps']:,} dropped",
        "Learning": f"{figures['updates']:,} updates, {figures['replay_steps']:,} steps in replay",
        "Return": f"{mean_return} (mean of the last {min(episodes, 10)} of {episodes:,} episodes)",
    }
    if not episodes:
        lines["Return"] = "none yet, since no episode has ended"
    if figures.get("pretrained"):
        lines["Learning"] += f", after {figures['pretrained']:,} updates of pretraining"
    if figures.get("is_collection"):
        del lines["Learning"]
    if returns := _several_returns(figures):
        means = ", ".join(f"{name} {_number(mean, ',.1f')}" for name, mean in returns.items())
        lines["Policies"] = f"{means} (mean return of each one's agents)"
    if figures.get("base_return") is not None:
        lines["Base"] = f"{figures['base_return']:,.1f} (mean of the episodes that it played alone)"
    if cuts := figures["residual_cuts"]:
        lines["Floor"] = f"{figures['residual_share']:.0%} of the correction is in use; cuts so far: {cuts:,}"
    if collapses := figures.get("collapses"):
        lines["Progress"] = f"collapses after which an earlier policy was put back: {collapses:,}"
    if counts := safeguard_counts(figures):
        lines["Safety"] = ", ".join(f"{label}: {count}" for label, count in counts.items())
    if figures["eval_return"] is not None:
        lines["Greedy"] = f"{figures['eval_return']:,.1f} (last evaluation)"
    if figures["info"]:
        means = ", ".join(f"{key} {mean:.3g}" for key, mean in figures["info"].items())
        lines["Info"] = f"{means} (mean at the ends of recent episodes)"
    if (motors := figures["motors"].get("whole_run")) and motors["entries"]:
        name, busiest = max(motors["entries"].items(), key=lambda entry: entry[1]["reversals"])
        lines["Motors"] = (
            f"{name} reversed most often, in {busiest['reversals']:,} of {motors['steps']:,} steps"
        )
    if figures["rate_asked"] is not None:
        late = "" if figures["has_own_clock"] else f", p99 lateness {_microseconds(figures['lateness_p99'])}"
        missed = f"missed ticks {figures['missed_ticks']:,}" + (" in the whole run" if is_resumed else "")
        lines["Clock"] = f"{_rate(figures)}{late}{since}, {missed}"
    elif figures["has_own_clock"]:
        lines["Clock"] = (
            f"{_rate(figures)}{since}. To count missed ticks, set TrainerConfig.unroll_step_interval"
        )
    if (unanswered := figures.get("steps_without_action")) is not None:
        lines["Policy"] = f"in the background, {unanswered:,} steps without an action{since}"
    if is_real_time or is_worth_telling(outcomes, is_real_time):
        lines["Plant"] = describe(outcomes)
    return "\n".join(f"  {label:<9}{text}" for label, text in lines.items())


def closing_warnings(figures: dict[str, Any]) -> list[str]:
    """Returns the warnings for a run that went to its end, but cannot have done what was meant."""
    warnings = []
    if not (figures["updates"] or figures.get("pretrained") or figures.get("is_collection")):
        warnings.append(
            f"Nothing was learned: the run ended with {figures['replay_steps']:,} usable steps in replay, "
            "before TrainerConfig.initial_collect_steps."
        )
    if figures["rate_asked"] and (figures["missed_ticks"] or 0) > 0.01 * figures["env_steps"]:
        warnings.append("Over 1% of the ticks were missed. `python -m alf_async.check` shows why.")
    return warnings


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _rate(figures: dict[str, Any]) -> str:
    if (asked := figures["rate_asked"]) is None:
        if figures["has_own_clock"]:
            return f"{_number(figures['rate'], ',.2f')} Hz"
        return f"{_number(figures['steps_per_second'], ',.0f')} steps/s"
    digits = max(3 - math.floor(math.log10(asked)), 1)
    return f"{_number(figures['rate'], f',.{digits}f')} of {asked:,.6g} Hz"


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.0f} us"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form if abs(value) < 1e15 else ".3g")
