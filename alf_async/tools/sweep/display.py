"""What the terminal shows of a sweep: its runs as they go, then their ranking and what to do next."""

import logging
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from alf_async.core.shell import shell_line
from alf_async.runs.ranking import credited, ranking_figure
from alf_async.tools.sweep.trial_run import State, TrialRun
from alf_async.training.terminal.console import LiveTable
from alf_async.training.wording import duration

_TABLE_SECONDS, _LINE_SECONDS = 1, 30
_STYLES = {"running": "cyan", "failed": "red", "stopped": "yellow", "waiting": "dim", "done": "green"}
_LINES_BESIDE_ROWS = 5

_logger = logging.getLogger("alf_async")
_FIGURES = {
    "eval_return": "the last evaluation's return",
    "mean_return": "the return of the last 10 episodes",
}


class SweepDisplay:
    """A live table on a terminal. Any other output gets a line at each start and end, and now and then."""

    def __init__(self, console: Console, runs: Sequence[TrialRun]) -> None:
        self._console, self._runs = console, runs
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        self._live = LiveTable(console)
        self._due_at = 0.0 if self._is_live else time.monotonic() + _LINE_SECONDS
        self._is_stopping = False

    def announce(self, run: TrialRun) -> None:
        if run.state == "failed":
            _logger.error("Failed   %s: %s", run.trial.name, run.cause)
        elif self._is_live:
            self._due_at = 0.0
        elif run.state == "running":
            _logger.info("Started  %s on %s", run.trial.name, run.share)
        else:
            _logger.info("%s", _line(run))
        if run.halt and any(other.state == "running" for other in self._runs):  # or the closing text is next
            _logger.warning("%s", run.halt.describe(run.folder))

    def announce_stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            _logger.info("Stopping. Each run stops its env and saves; a second Ctrl-C hurries them.")

    def refresh(self) -> None:
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + (_TABLE_SECONDS if self._is_live else _LINE_SECONDS)
        if not self._is_live:
            lines = [_line(run) for run in self._runs if run.state == "running"]
            _logger.info("%s", "\n".join([*lines, tally(self._runs)]))
        else:
            self._live.show(table(self._runs, self._console.height))

    def hide(self) -> None:
        self._live.hide()


def table(runs: Sequence[TrialRun], height: int) -> RenderableType:
    """If not all runs fit, those that are running or have failed come first."""
    room = max(height - _LINES_BESIDE_ROWS, 1)
    shown = (
        runs if len(runs) <= room else sorted(runs, key=lambda run: get_args(State).index(run.state))[:room]
    )
    rows = [_cells(run) for run in shown]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    grid = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    grid.add_column("#", justify="right", no_wrap=True)
    grid.add_column("setting")  # the only column that gives way on a narrow terminal
    for heading in ("seed", "state", *headings):
        grid.add_column(heading, justify="left" if heading == "state" else "right", no_wrap=True)
    for run, row in zip(shown, rows, strict=True):
        state = "starting" if run.state == "running" and not run.has_reported else run.state
        grid.add_row(
            str(run.trial.number),
            Text(run.trial.label, no_wrap=True, overflow="ellipsis"),
            str(run.trial.seed),
            Text(state, _STYLES[run.state]),
            *(Text(row[heading]) for heading in headings),
        )
    hidden = f"  {len(runs) - len(shown)} not shown." if len(shown) < len(runs) else ""
    return Group(grid, Text.assemble((tally(runs), "bold"), (f"{hidden}  Ctrl-C stops", "dim")))


def tally(runs: Sequence[TrialRun]) -> str:
    counts = Counter(run.state for run in runs)
    others = [f"{counts[state]} {state}" for state in get_args(State) if counts[state] and state != "done"]
    return ", ".join([f"{counts['done']} of {len(runs)} runs done", *others]) + "."


def rounded(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _cells(run: TrialRun) -> dict[str, str]:
    """A cell is empty where its figure is unknown or does not apply."""
    summary, share = run.summary, run.share if run.state == "running" else None
    mean_return, seconds_left = summary.get("mean_return"), summary.get("seconds_left")
    return {
        "steps": f"{summary['env_steps']:,}" if "env_steps" in summary else "",
        "return": "" if mean_return is None else rounded(mean_return),
        "missed": f"{summary['missed_ticks']:,}" if summary.get("rate_asked") else "",
        "left": duration(seconds_left) if share and seconds_left is not None else "",
        "GPU": (share.gpu or "")[:12] if share else "",
    }


def _line(run: TrialRun) -> str:
    figures = [f"{heading} {text}" for heading, text in _cells(run).items() if text]
    return " | ".join([f"{run.state.capitalize():<9}{run.trial.name}", *figures])


class Standing(NamedTuple):
    number: int
    label: str
    returns: list[float]  # of the seeds that are done
    seeds: int


def score_of(run: TrialRun, figure: str, info_key: str | None) -> float | None:
    """With an `info_key`, the score is its mean at the ends of the episodes that `figure` is of."""
    if run.state != "done":
        return None
    summary = credited(run.summary)
    info = summary.get("eval_info" if figure == "eval_return" else "info") or {}
    return info.get(info_key) if info_key else summary.get(figure)


def standings(runs: Sequence[TrialRun], figure: str, info_key: str | None = None) -> list[Standing]:
    """The best comes first. Only finished runs count, since one that is cut short drags its setting down."""
    by_setting = defaultdict(list)
    for run in runs:
        by_setting[run.trial.number, run.trial.label].append(run)
    found = []
    for (number, label), seeds in by_setting.items():
        values = (score_of(run, figure, info_key) for run in seeds)
        if returns := [value for value in values if value is not None]:
            found.append(Standing(number, label, returns, len(seeds)))
    return sorted(found, key=lambda standing: -statistics.fmean(standing.returns))


def halts(runs: Sequence[TrialRun]) -> list[str]:
    return [run.halt.describe(run.folder) for run in runs if run.halt]


def closing_text(runs: Sequence[TrialRun], sweep_dir: Path, info_key: str | None = None) -> str:
    folder = shell_line(sweep_dir)
    last = [*halts(runs), tally(runs)]
    if any(run.state != "done" for run in runs):
        last.append(f"To resume, run the same command with --root_dir {folder}")
    if any(run.summary.get("env_steps") for run in runs):
        last.append(f"To compare the runs: python -m alf_async.report {folder} --out report.html")
    return "\n\n".join("\n".join(part) for part in (_ranking(runs, info_key), _failures(runs), last) if part)


def _ranking(runs: Sequence[TrialRun], info_key: str | None) -> list[str]:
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
    if left_out := sorted({run.trial.number for run in done} - {each.number for each in ranked}):
        numbers = ", ".join(f"#{number}" for number in left_out)
        lines.append(f"Not ranked, since the learned policy ended no episode without help: {numbers}")
    return [f"Settings by {measure}, over the seeds that are done:", *lines]


def _failures(runs: Sequence[TrialRun]) -> list[str]:
    """Lists each cause once, since one fault often hits many runs."""
    by_cause = defaultdict(list)
    for run in runs:
        if run.state == "failed":
            by_cause[run.cause].append(run.log if run.log.exists() else run.folder)
    return [
        line
        for cause, logs in by_cause.items()
        for line in (f"Failed: {cause}", *(f"  {log}" for log in logs))
    ]
