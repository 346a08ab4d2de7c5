"""Target 5: compiled updates a second on one thread, and the clock beside them.

Ours runs beside an unroller. The peers and the products have the machine to themselves.
"""

import sys
import time
from collections.abc import Iterator, Sequence

from compare.contenders import NAMES, OURS, ours
from compare.figures import Figures, rate
from compare.results import Results
from compare.stage import Stage
from compare.target import Check, Target, Trial, figures_table, ratio_check
from compare.targets import clock
from compare.targets.windows import Window, labels, trials_for

_UPDATES = "updates_per_second"
_TIMES_PEERS = {"sb3": {"sac_64": 5.0, "sac": 1.7}, "rltools": {"sac_64": 1.0, "sac": 1.0}}
_ONE_THREAD = {"learner_threads": 1}
_PRODUCTS = ("products", "compiled_products")


def _sac(width: int, batch: int) -> Window:
    settings = _ONE_THREAD | {"mini_batch_size": batch}
    settings |= {f"SacAlgorithm.{part}_hidden_sizes": (width, width) for part in ("actor", "critic")}
    label, contenders = f"SAC, width {width}, batch {batch}", (OURS, "sb3", "rltools")
    sizes = (str(width), str(batch))
    return Window(
        label, "Idle", 100, 4, contenders, our_settings=settings, updates="compiled", peer_flags=sizes
    )


def _measure_products(stage: Stage, contender: str, _: Sequence[str]) -> Iterator[Figures]:
    flags = ["--compiled"] * (contender == "compiled_products")
    with stage.running([sys.executable, "-m", "compare.contenders.products", "Idle", *flags]):
        stage.wait_for(lambda: stage.count("updates") > 100, "its first products")
        first = stage.count("updates")
        time.sleep(_XQC["xqc"].seconds * stage.settings.scale)
        yield {_UPDATES: rate(stage.times("updates")[first:])}


_XQC = {
    "xqc": Window(
        "XQC", "Idle", 100, 8, [OURS], our_conf=ours.XQC, our_settings=_ONE_THREAD, updates="compiled"
    )
}
_SIZES = {"sac_64": _sac(64, 100), "sac": _sac(256, 256)}
_CLOCKS = {
    f"{hertz}hz_{updates}": Window(
        f"{hertz:,} Hz, {updates}", "Idle", hertz, 6, (OURS, "empty_loop"), updates=updates
    )
    for updates in ("compiled", "compiling")
    for hertz in (1000, 5000)
}
TRIALS = trials_for(_XQC) + [Trial(each, ["xqc"], _measure_products) for each in _PRODUCTS]
TRIALS += trials_for(_SIZES) + trials_for(_CLOCKS)


def checks(results: Results) -> list[Check]:
    shares = [
        ratio_check(results, f"XQC: share of its products' rate {how}", "xqc", floor, _UPDATES, 0.5)
        for floor, how in zip(_PRODUCTS, ("in torch", "in our kernels"), strict=True)
    ]
    speeds = [
        ratio_check(results, f"{_SIZES[case].label}: times {NAMES[peer]}", case, peer, _UPDATES, least)
        for peer, cases in _TIMES_PEERS.items()
        for case, least in cases.items()
    ]
    return shares + speeds + clock.steadiness_checks(results, labels(_CLOCKS))


def tables(results: Results) -> list[str]:
    starts = {"first_step_seconds": "First step, s", "first_update_seconds": "First update, s"}
    return [
        figures_table(results, TRIALS, labels(_XQC), {_UPDATES: "Updates/s", **starts}),
        figures_table(results, TRIALS, labels(_SIZES), {_UPDATES: "Updates/s"}),
        figures_table(results, TRIALS, labels(_CLOCKS), clock.COLUMNS),
    ]


TARGET = Target("updates", "Compiled updates", TRIALS, checks, tables)
