"""Target 3: two 224x224 RGB cameras at 50 Hz, while the learner samples batches of 256 as fast as it can.

A batch holds 256 observations and the 256 that follow them, 154 MB, and is moved to the learner's device. No
gradient is taken. SAC's policy acts, with a convolutional encoder for each camera.
"""

from compare.contenders import OURS, ours
from compare.results import Results
from compare.target import Check, Target, figures_table
from compare.targets import clock
from compare.targets.windows import Window, labels, trials_for

_CASE = "cameras"
_WINDOW = Window(
    "50 Hz",
    "Cameras",
    rate=50,
    seconds=10,
    contenders=(OURS, "empty_loop", "torchrl"),
    our_conf=ours.SAC_WITHOUT_GRADIENTS,
    our_settings={"replay_buffer_length": 1000},
)
TRIALS = trials_for({_CASE: _WINDOW})


def checks(results: Results) -> list[Check]:
    shortfall = 100 * abs(1 - results.median(_CASE, OURS, "steps_per_second") / _WINDOW.rate)
    return [
        Check("Error of the rate, %", round(shortfall, 3), "at most", 0.5),
        clock.late_check(results, _CASE, "50 Hz"),
    ]


def tables(results: Results) -> list[str]:
    columns = clock.COLUMNS | {"updates_per_second": "Batches/s"}
    return [figures_table(results, TRIALS, labels({_CASE: _WINDOW}), columns)]


TARGET = Target("cameras", "Two cameras while the learner samples", TRIALS, checks, tables)
