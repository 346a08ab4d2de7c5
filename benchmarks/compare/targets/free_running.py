"""Target 2: steps a second of one env that runs free, with the network choosing every action."""

from pathlib import Path

from compare import plots
from compare.contenders import OURS, ours
from compare.results import Results
from compare.target import Check, Target, figures_table, ratio_check
from compare.targets.windows import Window, labels, trials_for

WINDOWS = {
    "no_learner": Window(
        "CartPole, 64x64, no learner",
        "CartPole",
        rate=0,
        seconds=3,
        contenders=(OURS, "torchrl", "queue"),
        learns=False,
        our_conf=ours.SAC_WITHOUT_GRADIENTS,
        our_settings={"SacAlgorithm.actor_hidden_sizes": (64, 64)},
    ),
    "cart_pole": Window(
        "CartPole, 64x64, while SAC trains",
        "CartPole",
        rate=0,
        seconds=3,
        contenders=(OURS, "bare_env"),
        our_settings={"SacAlgorithm.actor_hidden_sizes": (64, 64)},
    ),
    "with_sac": Window(
        "256x256, only ours learns", "Idle", rate=0, seconds=10, contenders=(OURS, "plain_loop")
    ),
}
TRIALS = trials_for(WINDOWS)
_STEPS = "steps_per_second"


def checks(results: Results) -> list[Check]:
    return [
        ratio_check(results, "Steps/s with no learner, times TorchRL's", "no_learner", "torchrl", _STEPS, 8),
        ratio_check(
            results, "Steps/s on CartPole, times the env's alone", "cart_pole", "bare_env", _STEPS, 1 / 3
        ),
        ratio_check(
            results, "Steps/s while SAC trains, times a plain loop's", "with_sac", "plain_loop", _STEPS, 1.2
        ),
    ]


def tables(results: Results) -> list[str]:
    return [
        figures_table(
            results, TRIALS, labels(WINDOWS), {_STEPS: "Steps/s", "updates_per_second": "Updates/s"}
        )
    ]


def plot(results: Results, path: Path) -> None:
    with plots.panels(path, 1, 3, height=2.2) as panels:
        for panel, (case, window) in zip(panels, WINDOWS.items(), strict=True):
            spreads = {contender: results.spread(case, contender, _STEPS) for contender in window.contenders}
            plots.bars(panel, spreads, window.label, "Steps/s")


TARGET = Target("free_running", "Free-running, one env", TRIALS, checks, tables, plot)
