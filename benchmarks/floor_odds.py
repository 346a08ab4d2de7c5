"""How often the floor errs, on made-up scores whose truth is known. It takes two minutes and no plant.

A correction's effect is in deviations of one score, and grows in proportion to its share. Every twentieth
score is the base's, as on a plant.
"""

import itertools
import logging
from collections.abc import Callable

import numpy as np

from alf_async.training.agent.floor import Floor

RUNS, SCORES, CHANGE_AT = 100, 200, 100

# From the number of a score to the base's true mean and the effect of the whole correction.
CASES: dict[str, Callable[[int], tuple[float, float]]] = {
    "Helps by 0.5": lambda at: (0, 0.5),
    "Helps by 2": lambda at: (0, 2),
    "Helps by 1, and both fall by 10": lambda at: (-10 * (at >= CHANGE_AT), 1),
    "Helps by 1, and both rise by 10": lambda at: (10 * (at >= CHANGE_AT), 1),
    "Harms by 1": lambda at: (0, -1),
    "Harms by 10": lambda at: (0, -10),
    "Helps by 1, and then harms by 10": lambda at: (0, 1 if at < CHANGE_AT else -10),
    "Helps by 1, until the base gains 10": lambda at: (0, 1) if at < CHANGE_AT else (10, -9),
    "Harms by 10, and then helps by 2": lambda at: (0, -10 if at < CHANGE_AT // 4 else 2),
}
NOISES: dict[str, Callable[[np.random.Generator], float]] = {
    "Normal": lambda random: random.normal(),
    "A fall in one of ten": lambda random: 0.3 * random.normal() + 3.2 * (0.1 - (random.random() < 0.1)),
}


def simulate(case: Callable[[int], tuple[float, float]], noise: str, seed: int) -> tuple[int, float, float]:
    """Returns the cuts, the mean effect on the plant in the second half, and the last ceiling."""
    random, floor, effects = np.random.default_rng(seed), Floor(), []
    for at in range(SCORES):
        phased_in, (level, effect) = np.clip((at - 4) / 20, 0, 1), case(at)
        share = min(phased_in, floor.ceiling) * (at % 20 != 19)
        effects.append(share * effect)
        floor.add(level + effects[-1] + NOISES[noise](random), is_base=not share, share=phased_in)
    return floor.cuts, float(np.mean(effects[CHANGE_AT:])), floor.ceiling


def main() -> None:
    logging.disable(logging.WARNING)
    print(
        "| The correction | Noise | Runs with a cut | Mean effect in the second half | Last share, median |"
    )
    print("|---|---|---|---|---|")
    for noise, (name, case) in itertools.product(NOISES, CASES.items()):
        cuts, effects, ceilings = np.transpose([simulate(case, noise, seed) for seed in range(RUNS)])
        figures = f"{np.mean(cuts > 0):.0%} | {effects.mean():+.2f} | {np.median(ceilings):.0%}"
        print(f"| {name} | {noise} | {figures} |")


if __name__ == "__main__":
    main()
