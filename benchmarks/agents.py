"""Several agents, self-play and a population, with the shipped confs.

`self_play` is on the clock and needs an idle machine, and `spread` needs mpe2. Complete runs in the output
folder are not repeated. Prints Markdown tables, and exits 1 if a target is missed.
"""

import re
import sys
from pathlib import Path

import numpy as np
from head_start import EXAMPLES, heading, parts_parser, row, run_parts
from probes import output_of, read_summary, train_once

from alf_async.tools.report.history import RETURN, History

TEST_EPISODES = 200
SEARCH = "PpoAlgorithm.learning_rate=log_uniform(1e-6, 1e-1)"


def output_once(record: Path, command: str, *flags: object) -> str:
    if not record.exists():
        record.write_text(output_of(command, *map(str, flags)))
    return record.read_text()


def random_return(seed: int) -> float:
    """Of an agent, without alf_async."""
    from mpe2 import simple_spread_v4

    env, random, total = simple_spread_v4.parallel_env(), np.random.default_rng(seed), 0.0
    for _ in range(TEST_EPISODES):
        env.reset(seed=int(random.integers(2**31)))
        while env.agents:
            actions = {agent: random.integers(env.action_space(agent).n) for agent in env.agents}
            total += np.mean(list(env.step(actions)[1].values()))
    return total / TEST_EPISODES


def spread(output: Path, seeds: list[int]) -> bool:
    heading("Seed", "Random", "Trained")
    gains = []
    for seed in seeds:
        train_once("ppo_simple_spread", run := output / f"spread-{seed}", {"random_seed": seed})
        flags = [f"--num_episodes={TEST_EPISODES}", f"--conf_param=TrainerConfig.random_seed={1000 + seed}"]
        text = output_once(run / "play.txt", "play", f"--root_dir={run}", *flags)
        chance, trained = random_return(seed), float(re.findall(r"Mean return (\S+)", text)[0])
        row(str(seed), f"{chance:.1f}", f"{trained:.1f}")
        gains.append(trained - chance)
    return min(gains) > 0


def results(record: Path, player: Path, opponent: object, seed: int) -> tuple[int, ...]:
    """Won, drawn and lost. The game waits, so a match runs off the clock."""
    flags = [f"--num_episodes={TEST_EPISODES}", f"--conf_param=TrainerConfig.random_seed={1000 + seed}"]
    text = output_once(record, "match", player, opponent, "--rate=0", *flags)
    return tuple(map(int, re.findall(r"(\d+) won, (\d+) drawn, (\d+) lost", text)[0]))


def checkpoints(run: Path) -> dict[int, Path]:
    return {int(path.stem[5:]): path for path in sorted(run.glob("checkpoints/step-*.pt"))}


def self_play(output: Path, seeds: list[int]) -> bool:
    """The early checkpoint is the first that has learned, after 10 seconds."""
    heading("Seed", "Early step", "Against that", "Against random", "Against the script", "Missed ticks")
    shares = []
    for seed in seeds:
        conf, run = str(EXAMPLES / "paddles_self_play.gin"), output / f"self_play-{seed}"
        summary = train_once(conf, run, {"random_seed": seed})
        step, early = list(checkpoints(run).items())[1]
        cells = []
        for name, opponent in {
            "early": early,
            "random": "random",
            "script": "paddles:follow_the_ball",
        }.items():
            won, drawn, lost = results(run / f"match-{name}.txt", run, opponent, seed)
            cells.append(f"{won}-{drawn}-{lost}" + (f", {won / (won + lost):.0%}" if won + lost else ""))
            shares += [won / (won + lost)] if name != "script" else []
        ticks = summary["missed_ticks"] + summary["env_steps"] / summary["envs_per_unroller"]
        row(str(seed), f"{step:,}", *cells, f"{summary['missed_ticks'] / ticks:.1%}")
    return min(shares) >= 0.9


def population(output: Path, seeds: list[int]) -> bool:
    heading("Seed", "Returns of the plain sweep", "Median", "Returns of the population", "Median")
    gains = []
    for seed in seeds:
        flags = ["--conf=ppo_cart_pole", f"--search={SEARCH}", "--samples=4", "--max_parallel=2"]
        flags += [f"--search_seed={seed}", f"--seeds=[{seed}]"]
        returns = []
        for name, more in [("plain", []), ("population", ["--pbt_interval=30000"])]:
            folder = output / f"{name}-{seed}"
            output_once(output / f"{folder.name}.txt", "sweep", f"--root_dir={folder}", *flags, *more)
            returns.append(sorted(read_summary(run)["mean_return"] for run in folder.glob("0*")))
        row(str(seed), *(cell for each in returns for cell in (each, f"{np.median(each):.0f}")))
        gains.append(np.median(returns[1]) - np.median(returns[0]))
    return min(gains) > 0


def plot(output: Path, seeds: list[int], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for number, seed in enumerate(seeds):
        style = {"color": f"C{number}", "label": f"Seed {seed}"}
        steps, means = History(output / f"spread-{seed}")[RETURN]
        left.plot(steps[9:] / 1000, np.convolve(means, np.ones(10) / 10, "valid"), **style)

        steps = np.linspace(0, 150_000, 76)
        for name, line in [("population", style), ("plain", {"color": style["color"], "linestyle": ":"})]:
            curves = [np.interp(steps, *History(each)[RETURN]) for each in output.glob(f"{name}-{seed}/0*")]
            right.plot(steps / 1000, np.median(curves, axis=0), **line)
    left.axhline(random_return(0), color="grey", linestyle="--", label="Random")
    left.set(title="simple_spread", ylabel="Return of an agent")
    right.set(title="Population, and plain sweep (dotted)", ylabel="Return of the median member")
    for panel in (left, right):
        panel.set_xlabel("Thousands of env steps")
    left.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> int:
    parts = {part.__name__: part for part in (spread, self_play, population)}
    parser = parts_parser(__doc__, parts, Path("runs/agents"))
    parser.add_argument("--plot", type=Path, help="a picture of the curves of spread and population")
    flags = parser.parse_args()
    flags.output.mkdir(parents=True, exist_ok=True)
    code = run_parts(parts, flags.parts, flags.output, flags.seeds)
    if flags.plot:
        plot(flags.output.absolute(), flags.seeds, flags.plot)
    return code


if __name__ == "__main__":
    sys.exit(main())
