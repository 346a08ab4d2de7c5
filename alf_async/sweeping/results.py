"""What a sweep prints in the end: the ranking, the runs that did not finish, and what to do next."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from alf_async.core.shell import shell_line
from alf_async.sweeping.display import rounded, tally
from alf_async.sweeping.run import Run
from alf_async.training.ranking import credited, ranking_figure

_FIGURES = {
    "eval_return": "the last evaluation's return",
    "mean_return": "the return of the last 10 episodes",
}


class Standing(NamedTuple):
    number: int
    label: str
    returns: list[float]  # of the seeds that are done
    seeds: int


def score_of(run: Run, figure: str, info_key: str | None) -> float | None:
    """With an `info_key`, its mean at the ends of the episodes that `figure` is of."""
    if run.state != "done":
        return None
    summary = credited(run.summary)
    info = summary.get("eval_info" if figure == "eval_return" else "info") or {}
    return info.get(info_key) if info_key else summary.get(figure)


def standings(runs: Sequence[Run], figure: str, info_key: str | None = None) -> list[Standing]:
    """Best first. A run that is cut short would drag its setting down, so only finished ones count."""
    by_setting = defaultdict(list)
    for run in runs:
        by_setting[run.trial.number, run.trial.label].append(run)
    found = []
    for (number, label), seeds in by_setting.items():
        values = (score_of(run, figure, info_key) for run in seeds)
        if returns := [value for value in values if value is not None]:
            found.append(Standing(number, label, returns, len(seeds)))
    return sorted(found, key=lambda standing: -statistics.fmean(standing.returns))


def halts(runs: Sequence[Run]) -> list[str]:
    return [run.halt.describe(run.folder) for run in runs if run.halt]


def closing_text(runs: Sequence[Run], sweep_dir: Path, info_key: str | None = None) -> str:
    folder = shell_line(sweep_dir)
    last = [*halts(runs), tally(runs)]
    if any(run.state != "done" for run in runs):
        last.append(f"To resume, run the same command with --root_dir {folder}")
    if any(run.summary.get("env_steps") for run in runs):
        last.append(f"To compare the runs: python -m alf_async.report {folder} --out report.html")
    return "\n\n".join("\n".join(part) for part in (_ranking(runs, info_key), _failures(runs), last) if part)


def _ranking(runs: Sequence[Run], info_key: str | None) -> list[str]:
    done = [run for run in runs if run.state == "done"]
    figure = ranking_figure(run.summary for run in done)
    ranked = standings(runs, figure, info_key)
    if not ranked:
        cause = "no finished run has ended an episode that its learned policy played without help"
        return [f"There is no ranking, since {cause}."] if done else []
    rows = [("rank", "mean", "std", "seeds", "#", "setting")]
    for rank, (number, label, returns, seeds) in enumerate(ranked, 1):
        mean = rounded(statistics.fmean(returns))
        deviation = rounded(statistics.stdev(returns)) if len(returns) > 1 else "-"
        rows.append((str(rank), mean, deviation, f"{len(returns)} of {seeds}", str(number), label))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
    measure = f"info[{info_key!r}] at the ends of recent episodes" if info_key else _FIGURES[figure]
    return [f"Settings by {measure}, over the seeds that are done:", *lines]


def _failures(runs: Sequence[Run]) -> list[str]:
    """With each cause once, since one fault often hits many runs."""
    by_cause = defaultdict(list)
    for run in runs:
        if run.state == "failed":
            by_cause[run.cause].append(run.log if run.log.exists() else run.folder)
    return [
        line
        for cause, logs in by_cause.items()
        for line in (f"Failed: {cause}", *(f"  {log}" for log in logs))
    ]
