"""How much the trainer's memory grows with each Atari step, against one raw frame. Exits 1 above 1.2 times.

The growth is that of the whole process, while replay fills. Learning begins near the end.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from probes import describe_machine, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FRAME_BYTES = 84 * 84
LEARNING_STEPS = 300


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_env_steps": steps + LEARNING_STEPS, "initial_collect_steps": steps}
        summary = train("dqn_atari", Path(folder, "run"), settings)
        points = EventAccumulator(f"{folder}/run").Reload().Scalars("memory_mb/trainer")
    filling = [(point.step, point.value * 1e6) for point in points if steps / 10 < point.step < steps]
    growth = np.polyfit(*np.transpose(filling), 1)[0]
    print(f"{describe_machine()}\n{summary['replay_steps']:,} steps in replay, {summary['updates']} updates")
    print(f"{growth:,.0f} bytes a step: {growth / FRAME_BYTES:.2f} times a frame of {FRAME_BYTES:,} bytes")
    return 0 if growth <= 1.2 * FRAME_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
