"""Target 1: how steady the clock is from 50 Hz to 20 kHz, while SAC (256x256, batch 256) trains flat out."""

from pathlib import Path

import numpy as np

from compare import plots
from compare.contenders import OURS
from compare.results import Results
from compare.target import Check, Target, figures_table
from compare.targets.windows import Window, labels, trials_for

_CURVE = (OURS, "empty_loop", "torchrl")
_ALL = (OURS, "empty_loop", "busy_empty_loop", "torchrl", "queue")
_JUDGED = ("5000hz", "1000hz", "200hz", "100hz")
WINDOWS = {
    f"{rate}hz": Window(f"{rate:,} Hz", "Idle", rate, seconds, _ALL if rate >= 5000 else _CURVE)
    for rate, seconds in [(50, 4), (100, 10), (200, 8), (1000, 6), (2000, 2), (5000, 8), (10_000, 6)]
}
WINDOWS["20000hz"] = Window(
    "20,000 Hz, width 64",
    "Idle",
    20_000,
    4,
    _CURVE[:2],
    our_settings={"SacAlgorithm.actor_hidden_sizes": (64, 64)},
)
TRIALS = trials_for(WINDOWS)
COLUMNS = {
    "steps_per_second": "Rate, Hz",
    "p99_error_us": "p99 error of the period, µs",
    "late_percent": "Late periods, %",
    "cpu_percent": "Unroller's CPU, % of a core",
    "updates_per_second": "Updates/s",
}


def late_check(results: Results, case: str, label: str) -> Check:
    ours, floor = (results.median(case, each, "late_percent") for each in (OURS, "empty_loop"))
    return Check(
        f"Late periods at {label}, % (twice the empty loop's, plus 0.1)", ours, "at most", 2 * floor + 0.1
    )


def checks(results: Results) -> list[Check]:
    error = 100 * abs(results.median("10000hz", OURS, "steps_per_second") / 10_000 - 1)
    return [
        *steadiness_checks(results, {case: WINDOWS[case].label for case in _JUDGED}),
        Check("Error of the rate at 10,000 Hz, %", error, "at most", 0.5),
        late_check(results, "10000hz", "10,000 Hz"),
    ]


def steadiness_checks(results: Results, cases: dict[str, str]) -> list[Check]:
    found = []
    for case, label in cases.items():
        ours, floor = (results.median(case, each, "p99_error_us") for each in (OURS, "empty_loop"))
        what = f"p99 error at {label}, µs (50, or twice the empty loop's)"
        found += [
            Check(what, ours, "at most", float(np.maximum(50, 2 * floor))),
            late_check(results, case, label),
        ]
    return found


def tables(results: Results) -> list[str]:
    return [figures_table(results, TRIALS, labels(WINDOWS), COLUMNS)]


def plot(results: Results, path: Path) -> None:
    rates = [window.rate for window in WINDOWS.values()]
    with plots.panels(path, 2, 2, height=6) as panels:
        for panel, (figure, label) in zip(panels, COLUMNS.items(), strict=False):
            for contender in _ALL:
                points = {
                    each.rate: results.spread(case, contender, figure) for case, each in WINDOWS.items()
                }
                plots.curve(panel, contender, points)
            panel.set(xscale="log", xlabel="Rate asked for, Hz", ylabel=label)
            panel.set_xticks(rates, [f"{rate / 1000:g}k" if rate >= 1000 else f"{rate}" for rate in rates])
        rate, error, late, cpu = panels
        rate.set_yscale("log")
        error.set_yscale("log")
        late.set_yscale("symlog", linthresh=0.01)
        for panel in (late, cpu):
            panel.set_ylim(bottom=0)
        for panel in (rate, error, late):
            panel.yaxis.set_major_formatter("{x:,g}")
        rate.legend(frameon=False, fontsize="small")


TARGET = Target("clock", "A steady clock while SAC trains", TRIALS, checks, tables, plot)
