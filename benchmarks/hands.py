"""A live game from pixels and an arm with a gripper, on their clocks, with the confs in examples/.

The runs need an idle machine. `doom` needs vizdoom, and the others gym-hil, in a venv of its own. Complete
runs in the output folder are not repeated. Prints Markdown tables, and exits 1 if a target is missed.
"""

import sys
from pathlib import Path

import numpy as np
from head_start import EXAMPLES, collect, heading, parts_parser, row, run_parts
from probes import train_once

from alf_async.core.steps import StepType
from alf_async.runs.episodes import RecordedRun
from alf_async.tools.trained_run import TrainedRun
from alf_async.unroll.start import start_sync

CURVES = {
    "doom": ("ViZDoom from pixels", "Return", "episode_return"),
    "panda": ("Panda from states", "Unaided success", "env_info/unaided_success"),
    "cameras": ("Panda from cameras", "Unaided success", "env_info/unaided_success"),
}


def episode_ends(root_dir: Path) -> dict[str, np.ndarray]:
    """With `minutes` on the wall clock since the first reset."""
    chunks = list(RecordedRun(root_dir).chunks())
    ends = np.concatenate([rows[rows["step_type"] == StepType.LAST] for rows in chunks])
    return {name: ends[name] for name in ends.dtype.names} | {
        "minutes": (ends["time"] - chunks[0]["time"][0]) / 60
    }


def by_minute(ends: dict[str, np.ndarray], column: str) -> tuple[list[float], list[float]]:
    edges = np.linspace(0, ends["minutes"][-1], round(ends["minutes"][-1]) + 1)
    places = edges.searchsorted(ends["minutes"])
    return edges[1:].tolist(), [ends[column][places == at].mean() for at in range(1, len(edges))]


def test_ends(root_dir: Path, count: int, *overrides: str) -> np.ndarray:
    """The last rows of the final greedy policy's episodes, from starts of their own."""
    if not (record := root_dir / "benchmark_test.npy").exists():
        run = TrainedRun(root_dir, None, overrides)
        spec = run.run_conf.spec().with_options(greedy=True, max_env_steps=None, max_episodes=count)
        with start_sync(spec.with_options(seed=1000 + spec.options.seed)).wait_until_open() as unroller:
            unroller.update_parameter(run.agent(unroller.observation_space, unroller.action_space))
            ends = []
            while not unroller.finished:
                rows = unroller.gather_unroll_results(100).rows
                ends.append(rows[rows["step_type"] == StepType.LAST])
        np.save(record, np.concatenate(ends))
    return np.load(record)


def doom(output: Path, seeds: list[int]) -> bool:
    heading(
        "Seed", "Minutes", "Return in the last minute", "Greedy return", "Missed tics, %", "Updates a step"
    )
    returns = []
    for seed in seeds:
        summary = train_once(
            str(EXAMPLES / "doom_basic.gin"), run := output / f"doom-{seed}", {"random_seed": seed}
        )
        ends = episode_ends(run)
        returns.append(test_ends(run, 50)["episode_return"].mean())
        missed = 100 * ends["env_info/missed_tics"].sum() / ends["env_info/tics"].sum()
        figures = ends["minutes"][-1], by_minute(ends, "episode_return")[1][-1], returns[-1], missed
        row(str(seed), *(f"{each:.1f}" for each in (*figures, summary["updates"] / summary["env_steps"])))
    return min(returns) >= 70


def _picking(name: str, conf: str, tests: int, output: Path, seeds: list[int]) -> list[bool]:
    """Says of each seed whether it succeeds in 95% of its tests, and sooner than the demonstrations.

    The simulator waits, so the demonstrations and the test run off the clock.
    """
    columns = ["Minutes", "Unaided in the worst minute, %", "In the last, %", "Takeovers", "Test, %"]
    heading(
        "Seed", *columns, "Steps of a demonstration", "Of a test success", "Missed ticks", "Updates a step"
    )
    unpaced, verdicts = "TrainerConfig.unroll_step_interval=0", []
    for seed in seeds:
        shown, run = output / f"{name}-shown-{seed}", output / f"{name}-{seed}"
        flags = ["--num_episodes=20", "--only_successful", "--conf_param=make_panda.patience=0"]
        collect(conf, shown, 100 + seed, *flags, f"--conf_param={unpaced}")
        summary = train_once(str(EXAMPLES / conf), run, {"random_seed": seed, "prior_data": str(shown)})
        ends, test = episode_ends(run), test_ends(run, tests, unpaced, "make_panda.patience=100")
        shares, won = by_minute(ends, "env_info/unaided_success")[1], test["env_info/is_success"] > 0
        shown_steps, steps = episode_ends(shown)["episode_length"].mean(), test["episode_length"][won].mean()
        verdicts.append(won.mean() >= 0.95 and steps < shown_steps)
        figures = [ends["minutes"][-1], 100 * min(shares), 100 * shares[-1], ends["intervened"].sum()]
        figures += [100 * won.mean(), shown_steps, steps, summary["missed_ticks"]]
        row(
            str(seed),
            *(f"{each:.0f}" for each in figures),
            f"{summary['updates'] / summary['env_steps']:.1f}",
        )
    return verdicts


def panda(output: Path, seeds: list[int]) -> bool:
    return all(_picking("panda", "panda_pick.gin", 50, output, seeds))


def cameras(output: Path, seeds: list[int]) -> bool:
    """It has no target."""
    return bool(_picking("cameras", "panda_cameras.gin", 20, output, seeds))


def plot(output: Path, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(CURVES), figsize=(12, 3.4), layout="constrained")
    for panel, (name, (title, label, column)) in zip(panels, CURVES.items(), strict=True):
        for record in sorted(output.glob(f"{name}-[0-9]*/benchmark.json")):
            seed = record.parent.name.partition("-")[2]
            panel.plot(*by_minute(episode_ends(record.parent), column), marker=".", label=f"Seed {seed}")
        panel.set(title=title, xlabel="Minutes on the plant", ylabel=label, xlim=(0, None))
        panel.set(ylim=None if name == "doom" else (0, 1.05))
        panel.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> int:
    parts = {part.__name__: part for part in (doom, panda, cameras)}
    parser = parts_parser(__doc__, parts, Path("runs/hands"))
    parser.add_argument("--plot", type=Path, help="a picture of the curves of all runs in the output folder")
    flags = parser.parse_args()
    code = run_parts(parts, flags.parts, flags.output, flags.seeds)
    if flags.plot:
        plot(flags.output, flags.plot)
    return code


if __name__ == "__main__":
    sys.exit(main())
