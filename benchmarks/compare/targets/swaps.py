"""Target 4: what `update_parameter` costs the trainer, and whether a swap makes a tick late.

The machine makes some ticks late by itself, so the share with swaps may be 0.1 points above that without.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compare.contenders import OURS
from compare.figures import Figures
from compare.results import Results
from compare.stage import Stage
from compare.target import Check, Target, Trial, figures_table


class Size(NamedTuple):
    label: str
    width: int  # of two hidden layers
    rate: float  # of ticks and of swaps, in Hz
    seconds: float


SIZES = {
    "small": Size("72 thousand weights at 1 kHz", 256, 1000, 6),
    "medium": Size("1.1 million weights at 200 Hz", 1024, 200, 4),
    "large": Size("25 million weights at 20 Hz", 5000, 20, 6),
}


def measure(stage: Stage, _: str, cases: Sequence[str]) -> Iterator[Figures]:
    settings = stage.settings
    work = {
        case: [size.width, 1 / size.rate, size.seconds * settings.scale, settings.device]
        for case, size in SIZES.items()
        if case in cases
    }
    with stage.running([sys.executable, "-m", "compare.contenders.swapping", json.dumps(work)]):
        for case in work:
            result = stage.folder / f"{case}.json"
            stage.wait_for(result.exists, "its result", poll=0.5, work_seconds=work[case][2])
            yield json.loads(result.read_text())


TRIALS = [Trial(OURS, list(SIZES), measure)]
_COLUMNS = {
    "swap_us": "`update_parameter`, µs",
    "copy_us": "One plain copy, µs",
    "copies": "In copies",
    "swap_late_percent": "Late periods with swaps, %",
    "copy_late_percent": "Without, %",
}


def checks(results: Results) -> list[Check]:
    found = []
    for case, size in SIZES.items():
        swap, copy, _, late, late_without = (results.median(case, OURS, figure) for figure in _COLUMNS)
        found += [
            Check(f"{size.label}: cost, µs (three copies, plus 100)", swap, "at most", 3 * copy + 100),
            Check(
                f"{size.label}: late periods, % (as without, plus 0.1)", late, "at most", late_without + 0.1
            ),
        ]
    return found


def tables(results: Results) -> list[str]:
    return [figures_table(results, TRIALS, {case: size.label for case, size in SIZES.items()}, _COLUMNS)]


TARGET = Target("swaps", "Sending weights", TRIALS, checks, tables)
