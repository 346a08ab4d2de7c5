"""An exported policy gives the actions that the unroller does."""

import json
import shutil

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import act, sample, time_step
from commands import export_policy
from folders import FIXTURES, ROOT
from gymnasium import spaces
from internal.core import leaves
from run_files import amend_checkpoint, newest_checkpoint
from tools.export.export_support import BOX, COMMON, FACTS, RARE, VECTOR, manuals_code, save_run, unroll

from alf_async import AlfError

FIXTURE = FIXTURES / "policy_1.pt2"

# As docs/reference/play.md has it. Flat dicts come in another order than the space's.
ALONE = """
import sys
sys.modules.update(alf_async=None, gymnasium=None, gin=None)
import torch

for path in sys.argv[1:]:
    program = torch.export.load(path)
    policy = program.module()
    (_, first_state), _ = program.example_inputs
    actions = []
    for is_first, observation in torch.load(path + ".in"):
        if isinstance(observation, dict) and all(map(torch.is_tensor, observation.values())):
            observation = dict(reversed(observation.items()))
        action, state = policy(observation, first_state if is_first else state)
        actions.append(action)
    torch.save(actions, path + ".out")
"""


def has_float64(path):
    program = torch.export.load(path)
    values = [node.meta.get("val") for node in program.graph.nodes]
    values += [*program.state_dict.values(), *program.constants.values()]
    return any(getattr(value, "dtype", None) is torch.float64 for value in values)


@pytest.mark.parametrize("cases", [COMMON, RARE], ids=["common", "rare"])
def test_torch_alone_gives_the_unrollers_actions(cases, tmp_path, runs):
    expected = {}
    for name, case in cases.items():
        steps = unroll(*save_run(tmp_path / name, *case), *case[1:3])
        export_policy(tmp_path / name, path := tmp_path / f"{name}.pt2")
        torch.save([step[:2] for step in steps], f"{path}.in")
        expected[str(path)] = [step[2] for step in steps]
        assert str(ROOT).encode() not in path.read_bytes()
        assert has_float64(path) == (name == "sac_integers"), name  # Only its observation is float64.
    runs.script(ALONE.replace("sys.argv[1:]", repr(list(expected)))).finish()
    for path, actions in expected.items():
        torch.testing.assert_close(torch.load(f"{path}.out"), actions, atol=1e-4, rtol=1e-4)
        assert len({str(leaves(action)) for action in actions}) > 2, path


@pytest.mark.parametrize(("habit", "words"), [("branches", "pure tensor code"), ("", "reads the reward")])
def test_a_policy_that_would_act_differently_is_not_written(tmp_path, habit, words):
    save_run(tmp_path / "run", "Unexportable", VECTOR, BOX, f"UnexportableAlgorithm.habit = {habit!r}")
    with pytest.raises(AlfError, match=words):
        export_policy(tmp_path / "run", tmp_path / "a.pt2")
    assert not list(tmp_path.glob("a.*"))


@pytest.mark.parametrize(("dtype", "deviation"), [(np.float32, 2e-3), (np.float64, 1e-5)])
def test_a_reading_far_from_0_keeps_its_digits(tmp_path, dtype, deviation):
    """In float32 the mean alone would be off by a share of the deviation that shows in the actions."""
    mean = 1000.00003
    space = spaces.Box(dtype(mean - 2 * deviation), dtype(mean + 2 * deviation), (3,), dtype)
    _, agent = save_run(tmp_path / "run", "Xqc", space, BOX, "")
    weights = newest_checkpoint(tmp_path / "run")["agent"]
    moments = {"mean": mean, "variance": deviation**2, "low": mean - 1, "high": mean + 1}
    for name, value in moments.items():
        weights[f"algorithm.policy.encoder.moments.0.{name}"].fill_(value)
    agent.load_state_dict(weights)
    amend_checkpoint(tmp_path / "run", agent=weights)
    export_policy(tmp_path / "run", tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2")
    for observation in sample(space, 4):
        action, _ = program.module()(observation, program.example_inputs[0][1])
        expected = act(agent.policy.eval().predict_step, time_step(observation[None]))[0]
        torch.testing.assert_close(action, expected, rtol=0, atol=1e-4)
    assert has_float64(tmp_path / "a.pt2") == (dtype is np.float64)


def test_format_1_still_acts():
    files = {FACTS: ""}
    program = torch.export.load(FIXTURE, extra_files=files)
    action, _ = program.module()(torch.tensor([1.0, -2.0, 0.5]), program.example_inputs[0][1])
    assert json.loads(files[FACTS])["version"] == 1
    assert action.tolist() == pytest.approx([-0.98, 8.95075], abs=1e-4)


def test_the_manuals_code_acts(tmp_path, monkeypatch, capsys):
    code = manuals_code("import torch")
    shutil.copy(FIXTURE, tmp_path / "policy.pt2")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert BOX.contains(names["action"].detach().numpy())
    assert "grad_fn" not in capsys.readouterr().out
