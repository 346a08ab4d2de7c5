"""An exported policy obeys the action_mask."""

import numpy as np
import pytest
import torch
from commands import export_policy
from gymnasium import spaces
from tools.export.export_support import ALL, BOX, VECTOR, save_run

CARDS = spaces.Discrete(5, start=1)
HAND = spaces.Dict(card=CARDS, move=BOX)


def in_torch(path):
    program = torch.export.load(path)
    policy, (_, state) = program.module(), program.example_inputs[0]

    def act(observation):
        nonlocal state
        action, state = policy({key: torch.tensor(leaf) for key, leaf in observation.items()}, state)
        return action["card"] if isinstance(action, dict) else action

    return act


def in_onnx(path):
    session, state = pytest.importorskip("onnxruntime").InferenceSession(path), {}
    names = [output.name for output in session.get_outputs()]

    def act(observation):
        inputs = {f"observation/{key}": leaf for key, leaf in observation.items()}
        outputs = dict(zip(names, session.run(names, inputs | state), strict=True))
        state.update(
            {name.removeprefix("next_"): outputs[name] for name in names if name.startswith("next_")}
        )
        return outputs[names[0]]

    return act


@pytest.mark.parametrize(
    ("suffix", "algorithm", "actions", "dtype", "settings"),
    [
        ("pt2", "Xqc", HAND, np.float32, ALL),
        ("pt2", "Dqn", CARDS, np.int8, ""),
        ("onnx", "Ppo", HAND, np.int8, ALL),
        ("onnx", "Sac", CARDS, np.bool_, ""),
    ],
    ids=["xqc", "dqn", "ppo", "sac"],
)
def test_every_move_is_legal(tmp_path, suffix, algorithm, actions, dtype, settings):
    if suffix == "onnx":
        pytest.importorskip("onnxruntime")
    space = spaces.Dict({"action_mask": spaces.Box(0, 1, (5,), dtype), "board": VECTOR}, seed=0)
    save_run(tmp_path / "run", algorithm, space, actions, settings)
    export_policy(tmp_path / "run", path := tmp_path / f"policy.{suffix}")
    act = (in_onnx if suffix == "onnx" else in_torch)(path)
    for bits in range(32):
        mask = (bits >> np.arange(5) & 1).astype(dtype)
        card = int(act(space.sample() | {"action_mask": mask}))
        assert mask[card - 1] if bits else card == 1
