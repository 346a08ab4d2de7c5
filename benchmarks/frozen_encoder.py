"""What `frozen_encoder` saves, with ResNet-18 and two cameras of 128 by 128. It needs the extra `vision`.

The other way to use a frozen network is as the algorithm's own image encoder. The floor is the same learner
on the robot's readings alone. Updates are uncompiled, on one thread, and include drawing the batch.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import timm
import torch
from gymnasium import spaces
from head_start import heading, row
from probes import describe_machine

from alf_async.algorithms import SacAlgorithm, XqcAlgorithm
from alf_async.algorithms.optimization import without_denormals
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout
from alf_async.networks import make_encoder
from alf_async.runs.checkpoints import encode
from alf_async.training.agent.agent import build_agent
from alf_async.training.learners.learner import make_learner
from alf_async.unroll.policy.weights import WeightsLayout

MODEL = "timm/resnet18.a1_in1k"
CAMERA, READINGS = spaces.Box(0, 255, (128, 128, 3), np.uint8), spaces.Box(-1, 1, (18,))
SEEN = spaces.Dict(front=CAMERA, wrist=CAMERA, readings=READINGS)
HAND = spaces.Dict(arm=spaces.Box(-1, 1, (3,)), gripper=spaces.Discrete(3))
ROUNDS, SECONDS_A_ROUND, BATCH = 3, 2.0, 128


class FrozenInside(torch.nn.Module):
    output_size = 512

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.network = timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=0)
        self.network.requires_grad_(False)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.network.eval()(frames.movedim(3, 1) / 255)


def prepared(seen: spaces.Space, **settings: object) -> tuple:
    config = TrainerConfig(mini_batch_size=BATCH, initial_collect_steps=1, num_env_steps=100, **settings)
    agent, layout = build_agent(config, seen, HAND, 1), Layout(seen, HAND)
    rows, random = layout.empty(64), np.random.default_rng(0)
    rows["sequence"], rows["step_type"][1:], rows["discount"] = np.arange(64), 1, 1
    for name in rows.dtype.names:
        if name.startswith(("observation", "reward")):
            rows[name] = random.uniform(0, 255 if rows[name].ndim > 2 else 1, rows[name].shape)
    learner = make_learner(agent, config, layout, 1, "cpu", seed=0)
    learner.add(rows)
    return agent, learner


def updates_a_second(learner) -> float:
    began, count = time.monotonic(), 0
    with without_denormals():
        while (seconds := time.monotonic() - began) < SECONDS_A_ROUND:
            count += sum(1 for _ in learner.train(1))
    return count / seconds


def main() -> int:
    torch.set_num_threads(1)
    print(describe_machine())
    heading("Learner", "ResNet-18", "Updates a second", "Checkpoint, MB", "Each sending of weights, MB")
    gains = []
    for ctor in (SacAlgorithm, XqcAlgorithm):
        inside = partial(ctor, encoder_ctor=partial(make_encoder, image_encoder_ctor=FrozenInside))
        ways = {
            "As the algorithm's encoder": prepared(SEEN, algorithm_ctor=inside, num_updates_per_train_iter=1),
            "As `frozen_encoder`": prepared(SEEN, algorithm_ctor=ctor, frozen_encoder=MODEL),
            "No cameras": prepared(READINGS, algorithm_ctor=ctor),
        }
        rounds = [[updates_a_second(learner) for _, learner in ways.values()] for _ in range(ROUNDS)]
        rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
        for (name, (agent, _)), rate in zip(ways.items(), rates, strict=True):
            optimizers = {key: each.state_dict() for key, each in agent.algorithm.optimizers.items()}
            sizes = (
                len(encode({"agent": agent.state_dict(), **optimizers})),
                WeightsLayout.of(agent.policy).nbytes,
            )
            row(ctor.__name__, name, f"{rate:.3g}", *(f"{size / 1e6:.1f}" for size in sizes))
        gains.append(rates[1] / rates[0])
    print("\nTimes as many updates:", ", ".join(f"{gain:,.0f}" for gain in gains))
    return min(gains) < 20


if __name__ == "__main__":
    sys.exit(main())
