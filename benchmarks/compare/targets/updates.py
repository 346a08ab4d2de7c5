"""Target 5: SAC's compiled updates a second on one thread, and the clock beside them.

Ours runs beside an unroller. The peers have the machine to themselves.
"""

from compare.contenders import OURS
from compare.results import Results
from compare.target import Check, Target, figures_table, ratio_check
from compare.targets import clock
from compare.targets.windows import Window, labels, trials_for

_UPDATES = "updates_per_second"
_TIMES_SB3 = {"sac_64": 5.0, "sac": 1.7}


def _sac(width: int, batch: int) -> Window:
    settings = {"learner_threads": 1, "mini_batch_size": batch}
    settings |= {f"SacAlgorithm.{part}_hidden_sizes": (width, width) for part in ("actor", "critic")}
    label, contenders = f"Width {width}, batch {batch}", (OURS, "sb3", "rltools")
    sizes = (str(width), str(batch))
    return Window(
        label, "Idle", 100, 4, contenders, our_settings=settings, updates="compiled", peer_flags=sizes
    )


_SIZES = {"sac_64": _sac(64, 100), "sac": _sac(256, 256)}
_CLOCKS = {
    f"{rate}hz_{updates}": Window(
        f"{rate:,} Hz, {updates}", "Idle", rate, 6, (OURS, "empty_loop"), updates=updates
    )
    for rate, updates in [(1000, "compiled"), (5000, "compiled"), (1000, "compiling")]
}
TRIALS = trials_for(_SIZES) + trials_for(_CLOCKS)


def checks(results: Results) -> list[Check]:
    speeds = [
        ratio_check(results, f"{_SIZES[case].label}: times Stable-Baselines3's", case, "sb3", _UPDATES, least)
        for case, least in _TIMES_SB3.items()
    ]
    return speeds + clock.steadiness_checks(results, labels(_CLOCKS))


def tables(results: Results) -> list[str]:
    return [
        figures_table(results, TRIALS, labels(_SIZES), {_UPDATES: "Updates/s"}),
        figures_table(results, TRIALS, labels(_CLOCKS), clock.COLUMNS),
    ]


TARGET = Target("updates", "Compiled updates", TRIALS, checks, tables)
