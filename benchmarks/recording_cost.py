"""What recording every episode costs the clock while SAC trains flat out. Needs an idle machine."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from probes import HERE, Timed, describe_machine, step_times, train

PICTURES = {"Not recording": None, "A ready 640x480 frame": "ready", "Pendulum-v1's render()": "drawn"}


class Filmed(Timed):
    """A ready frame, as from a camera's driver, shows the recorder's own cost. A drawn one adds pygame's."""

    def __init__(self, picture: str | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._pendulum = gym.make("Pendulum-v1", render_mode="rgb_array") if picture == "drawn" else None
        if self._pendulum:
            self._pendulum.reset(seed=0)
        blocks = np.random.default_rng(0).integers(256, size=(60, 40, 3), dtype=np.uint8)
        self._scene = blocks.repeat(16, axis=0).repeat(16, axis=1)  # which the frames pan over

    def render(self) -> Any:
        return self._pendulum.render() if self._pendulum else self._scene[self._count % 480 :][:480]


gym.register("Filmed-v0", Filmed)


def run(picture: str | None, interval: float, steps: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        log, root_dir = Path(folder, "times.npy"), Path(folder, "run")
        env = {"log": str(log), "steps": steps, "episode": steps}
        settings = {
            "unroll_step_interval": interval,
            "num_env_steps": steps,
            "record_interval": int(picture is not None),
            "create_environment.env_name": "recording_cost:Filmed-v0",
            "create_environment.env_kwargs": env | {"picture": picture},
        }
        summary = train(str(HERE / "timed_sac.gin"), root_dir, settings)
        error = np.percentile(abs(np.diff(step_times(log)) - interval), 99)
        in_step = np.load(min(root_dir.glob("experience/*.npy")))["env_step_time"][1:]
        episodes = [json.loads(path.read_text()) for path in root_dir.glob("episodes/*/episode.json")]
    kept, dropped = (sum(each[key] for each in episodes) for key in ("frames", "dropped_frames"))
    return [
        f"{np.percentile(in_step, 99) * 1e3:.2f}",
        f"{error * 1e6:,.0f}",
        f"{summary['missed_ticks']:,}",
        f"{dropped} of {kept + dropped}" if episodes else "",
        f"{summary['updates'] / summary['seconds']:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=100, help="in Hz")
    parser.add_argument("--seconds", type=float, default=10, help="of each run")
    flags = parser.parse_args()
    print(f"{flags.rate:g} Hz for {flags.seconds:g} s; {describe_machine()}\n")
    titles = [
        "p99 of a step, ms",
        "p99 error of the period, us",
        "Missed ticks",
        "Dropped frames",
        "Updates/s",
    ]
    print(f"| | {' | '.join(titles)} |\n" + "|---" * 6 + "|")
    for name, picture in PICTURES.items():
        cells = run(picture, 1 / flags.rate, int(flags.rate * flags.seconds))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
