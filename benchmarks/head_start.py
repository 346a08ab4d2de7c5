"""What a controller, a simulator's policy and demonstrations save, with the confs in examples/.

The learning runs are on the clock, one after another, and need an idle machine for about an hour. Complete
runs in the output folder are not repeated. Prints Markdown tables, and exits 1 if a target is missed.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from probes import HERE, describe_machine, output_of, train_once

from alf_async.core.steps import StepType
from alf_async.runs.checkpoints import Checkpoints
from alf_async.runs.episodes import RecordedRun
from alf_async.tools.trained_run import TrainedRun
from alf_async.unroll.start import start_sync

EXAMPLES = HERE.parent / "examples"
UPKIE_STEPS_A_MINUTE = 12_000
CART_INTERVAL, CART_STEPS = 0.04, {"moved": 1500, "from scratch": 4000}
FIRST_EPISODES = 5


def collect(conf: str, root_dir: Path, seed: int, *flags: str) -> None:
    """A complete collection is left as it is."""
    seeded = f"--conf_param=TrainerConfig.random_seed={seed}"
    output_of("collect", f"--conf={EXAMPLES / conf}", f"--root_dir={root_dir}", seeded, *flags)


def episodes(root_dir: Path) -> dict[str, np.ndarray]:
    rows = np.concatenate(list(RecordedRun(root_dir).chunks()))
    steps, ended = np.cumsum(rows["step_type"] != StepType.FIRST), rows["step_type"] == StepType.LAST
    return {
        "steps": steps[ended],
        "returns": rows["episode_return"][ended],
        "fell": rows["discount"][ended] == 0,
    }


def row(*cells: object) -> None:
    texts = ["; ".join(f"{each:,.0f}" for each in cell) if isinstance(cell, list) else cell for cell in cells]
    print(f"| {' | '.join(texts)} |")


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def residual(output: Path, seeds: list[int]) -> bool:
    """The controller alone learns nothing, and Upkie's simulator waits for it, so it runs off the clock."""
    conf, runs = "upkie_residual.gin", {}
    for seed in seeds:
        folders = {name: output / f"upkie-{name}-{seed}" for name in ("controller", "residual", "scratch")}
        collect(conf, folders["controller"], seed, "--conf_param=TrainerConfig.unroll_step_interval=0")
        train_once(str(EXAMPLES / conf), folders["residual"], {"random_seed": seed})
        train_once(str(EXAMPLES / conf), folders["scratch"], {"random_seed": seed, "base_policy": None})
        for name, folder in folders.items():
            runs.setdefault(name, []).append(episodes(folder))

    def falls(name: str, minutes: int) -> list[int]:
        return [run["fell"][run["steps"] <= minutes * UPKIE_STEPS_A_MINUTE].sum() for run in runs[name]]

    def late_returns(name: str) -> list[float]:
        return [run["returns"][run["steps"] > 3 * UPKIE_STEPS_A_MINUTE].mean() for run in runs[name]]

    heading("Upkie", "Falls in 2 minutes", "Falls in 5 minutes", "Mean return in the last 2 minutes")
    for name in runs:
        row(name, falls(name, 2), falls(name, 5), late_returns(name))
    is_better = min(late_returns("residual")) > max(late_returns("controller"))
    return is_better and sum(falls("residual", 2)) <= sum(falls("controller", 2))


def greedy_return(root_dir: Path, step: int) -> float:
    """Of 10 episodes on a copy of the plant that waits, with the same mass and delay."""
    run = TrainedRun(root_dir, str(step), ["create_environment.wrappers = [@heavier, @ActionDelay]"])
    spec = run.run_conf.spec().with_options(
        greedy=True, step_interval=0.0, max_env_steps=None, max_episodes=10
    )
    with start_sync(spec).wait_until_open() as unroller:
        unroller.update_parameter(run.agent(unroller.observation_space, unroller.action_space))
        rows = unroller.gather_unroll_results(10**5).rows
    return rows["episode_return"][rows["step_type"] == StepType.LAST].mean()


def transfer(output: Path, seeds: list[int]) -> bool:
    goals, firsts, seconds, falls = [], {}, {}, {}
    for seed in seeds:
        source = output / f"cart-simulator-{seed}"
        summary = train_once(str(EXAMPLES / "cart_simulator.gin"), source, {"random_seed": seed})
        goals.append(0.9 * summary["eval_return"])
        for name, steps in CART_STEPS.items():
            folder = output / f"cart-{name.replace(' ', '-')}-{seed}"
            settings = {"random_seed": seed, "init_from": str(source) if name == "moved" else None}
            settings |= {"num_env_steps": steps, "checkpoint_interval": 2.0, "num_checkpoints": 1000}
            train_once(str(EXAMPLES / "cart_robot.gin"), folder, settings)
            firsts.setdefault(name, []).append(greedy_return(folder, 0))
            good = (step for step in Checkpoints(folder).paths() if greedy_return(folder, step) >= goals[-1])
            step, run = next(good, math.inf), episodes(folder)
            seconds.setdefault(name, []).append(step * CART_INTERVAL)
            falls.setdefault(name, []).append(run["fell"][run["steps"] <= step].sum())
    heading("Cart", "Goal", "Return at the start", "Seconds to the goal", "Falls until then")
    for name in CART_STEPS:
        row(name, goals, firsts[name], seconds[name], falls[name])
    from_scratch = np.minimum(seconds["from scratch"], CART_STEPS["from scratch"] * CART_INTERVAL)
    return bool((seconds["moved"] <= from_scratch / 3).all())


def random_return(seed: int) -> float:
    env = gym.make("Pendulum-v1")
    env.reset(seed=seed)
    env.action_space.seed(seed)
    total = 0.0
    for _ in range(50):
        env.reset()
        total += sum(env.step(env.action_space.sample())[1] for _ in range(200))
    return total / 50


def demonstrations(output: Path, seeds: list[int]) -> bool:
    table = []
    for seed in seeds:
        shown, folder = output / f"pendulum-shown-{seed}", output / f"pendulum-pretrained-{seed}"
        flags = ["--num_episodes=10", "--conf_param=TrainerConfig.unroll_step_interval=0"]
        collect("pendulum_demonstrations.gin", shown, 1000 + seed, *flags)  # from other starts than the run's
        train_once(
            str(EXAMPLES / "pendulum_pretrained.gin"), folder, {"random_seed": seed, "prior_data": str(shown)}
        )
        low, high, returns = (
            random_return(seed),
            episodes(shown)["returns"].mean(),
            episodes(folder)["returns"],
        )
        first = returns[:FIRST_EPISODES].mean()
        table.append(
            [
                low,
                high,
                first,
                100 * (first - low) / (high - low),
                returns[FIRST_EPISODES:].mean(),
                returns.min(),
            ]
        )
    columns = [list(column) for column in zip(*table, strict=True)]
    heading(
        "Random",
        "Demonstrations",
        f"First {FIRST_EPISODES} episodes",
        "Share of the way, %",
        "Next 5",
        "Worst episode",
    )
    row(*columns)
    return min(columns[3]) >= 80


def parts_parser(description: str, parts: dict[str, Callable], output: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--output", type=Path, default=output)
    return parser


def run_parts(parts: dict[str, Callable], chosen: list[str], output: Path, seeds: list[int]) -> int:
    """The chosen ones, or all. Each says whether it has met its target."""
    print(describe_machine())
    missed = [name for name in chosen or parts if not parts[name](output.absolute(), seeds)]
    if missed:
        print(f"\nShort of the target: {', '.join(missed)}")
    return bool(missed)


def main() -> int:
    parts = {part.__name__: part for part in (residual, transfer, demonstrations)}
    parser = parts_parser(__doc__, parts, Path("runs/head_start"))
    flags = parser.parse_args()
    return run_parts(parts, flags.parts, flags.output, flags.seeds)


if __name__ == "__main__":
    sys.exit(main())
