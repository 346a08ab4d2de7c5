"""Target 5: SAC's updates a second on one thread, with 256x256 networks, two critics and batches of 256.

Ours runs beside a 100 Hz unroller. Stable-Baselines3 has the machine to itself.
"""

from compare.contenders import OURS
from compare.results import Results
from compare.target import Check, Target, figures_table, ratio_check
from compare.targets.windows import Window, labels, trials_for

_CASE, _UPDATES = "sac", "updates_per_second"
_WINDOWS = {_CASE: Window("SAC", "Idle", 100, 5, (OURS, "sb3"), our_settings={"learner_threads": 1})}
TRIALS = trials_for(_WINDOWS)


def checks(results: Results) -> list[Check]:
    return [ratio_check(results, "Updates/s, times Stable-Baselines3's", _CASE, "sb3", _UPDATES, 1.3)]


def tables(results: Results) -> list[str]:
    return [figures_table(results, TRIALS, labels(_WINDOWS), {_UPDATES: "Updates/s"})]


TARGET = Target("updates", "SAC's updates beside a 100 Hz unroller", TRIALS, checks, tables)
