"""A run's figures in words."""

import math
from typing import Any


def status_cells(figures: dict[str, Any], is_paused: bool) -> dict[str, str]:
    paced, goal = figures["rate_asked"] is not None, figures["num_env_steps"]
    cells = {
        "steps": f"{figures['env_steps']:,}" + (f" of {goal:,}" if goal else ""),
        "return": _number(figures["mean_return"], ",.1f"),
        "updates/s": _number(figures["updates_per_second"], ",.0f"),
        "policy lag": _number(figures["policy_lag"], ".1f"),
        "time left": duration(figures["seconds_left"]),
        "rate": _rate(figures) if paced else f"{_number(figures['steps_per_second'], ',.0f')} steps/s",
        "p99 lateness": _microseconds(figures["lateness_p99"]),
        "missed ticks": f"{figures['missed_ticks']:,}",
        "dropped": f"{figures['dropped_steps']:,}",
        "queue": f"{figures['queue_size']:,} of {figures['queue_capacity']:,}",
    }
    if is_paused:
        cells["rate"], cells["time left"] = "paused", "-"
    if not paced:
        del cells["p99 lateness"], cells["missed ticks"]
    if figures["eval_return"] is not None:
        cells["greedy return"] = _number(figures["eval_return"], ",.1f")
    return cells


def closing_summary(figures: dict[str, Any]) -> str:
    took, mean_return = duration(figures["seconds"]), _number(figures["mean_return"], ",.1f")
    episodes = figures["episodes"]
    lines = {
        "Steps": f"{figures['env_steps']:,} in {took}, {figures['dropped_steps']:,} dropped",
        "Learning": f"{figures['updates']:,} updates, {figures['replay_steps']:,} steps in replay",
        "Return": f"{mean_return} (mean of the last {min(episodes, 10)} of {episodes:,} episodes)",
    }
    if figures["eval_return"] is not None:
        lines["Greedy"] = f"{figures['eval_return']:,.1f} (last evaluation)"
    if figures["rate_asked"] is not None:
        lines["Clock"] = (
            f"{_rate(figures)}, p99 lateness {_microseconds(figures['lateness_p99'])}, "
            f"missed ticks {figures['missed_ticks']:,}"
        )
    return "\n".join(f"  {label:<9}{text}" for label, text in lines.items())


def closing_warnings(figures: dict[str, Any]) -> list[str]:
    """About a run that went to its end, but cannot have done what was meant."""
    warnings = []
    if not figures["updates"]:
        warnings.append("Nothing was learned: the run ended before TrainerConfig.initial_collect_steps.")
    if figures["missed_ticks"] > 0.01 * figures["env_steps"]:
        warnings.append("Over 1% of the ticks were missed. `python -m alf_async.check` shows why.")
    return warnings


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _rate(figures: dict[str, Any]) -> str:
    asked = figures["rate_asked"]
    digits = max(3 - math.floor(math.log10(asked)), 1)
    return f"{_number(figures['rate'], f',.{digits}f')} of {asked:,.6g} Hz"


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.0f} us"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
