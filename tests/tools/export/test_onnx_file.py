"""A policy that is exported to ONNX gives the actions that the unroller does."""

import json
import shutil
import sys

import numpy as np
import pytest
from commands import export_policy
from folders import FIXTURES, ROOT
from gymnasium import spaces
from internal.core import leaves, map_nest
from run_files import amend_checkpoint, newest_checkpoint
from tools.export.export_support import ALL, BOX, COMMON, FACTS, VECTOR, Dice, manuals_code, save_run, unroll

from alf_async import AlfError

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

FIXTURE = FIXTURES / "policy_1.onnx"
NARROW = spaces.Dict(count=spaces.Box(-9, 9, (2,), np.int16), touch=spaces.Box(0, 1, (2,), bool))
CASES = {
    "xqc": COMMON["xqc"],
    "ppo_lstm": COMMON["ppo_lstm"],
    "narrow_integers": ("Sac", NARROW, spaces.Box(-900, 900, (2,), np.int16), ALL),
}


class Replay(Dice):
    """Shows the observations of the unroller's episodes, and notes the actions."""

    def __init__(self, steps, *env_spaces):
        super().__init__(*env_spaces)
        self.steps, self.actions = steps, []

    def reset(self, *, seed=None, options=None):
        return map_nest(lambda leaf: leaf.numpy(), self.steps[len(self.actions)][1]), {}

    def step(self, action):
        self.actions.append(action)
        ends = len(self.actions) == len(self.steps) or self.steps[len(self.actions)][0]
        return None if ends else self.reset()[0], 0.0, False, ends, {}


@pytest.mark.parametrize("name", CASES)
def test_the_example_takes_the_unrollers_actions(name, tmp_path, capfd):
    from examples.onnx_policy import play_episode

    env_spaces = CASES[name][1:3]
    steps = unroll(*save_run(tmp_path / "run", *CASES[name]), *env_spaces)
    capfd.readouterr()
    export_policy(tmp_path / "run", path := tmp_path / "a.onnx")
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.glob("a.*")) == [path]
    assert str(ROOT).encode() not in path.read_bytes() and b"site-packages" not in path.read_bytes()
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    dtypes = {value.type.tensor_type.elem_type for value in graph.value_info}
    assert onnx.TensorProto.FLOAT in dtypes
    assert onnx.TensorProto.DOUBLE not in dtypes | {each.data_type for each in graph.initializer}

    session, env = onnxruntime.InferenceSession(path), Replay(steps, *env_spaces)
    while len(env.actions) < len(steps):
        play_episode(session, env, None)
    for action, (*_, expected) in zip(env.actions, steps, strict=True):
        for ours, theirs in zip(leaves(action), leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-4, rtol=1e-4, strict=True)
    assert len({str(action) for action in env.actions}) > 2


def test_a_policy_without_state_has_no_state_input(tmp_path):
    save_run(tmp_path / "run", "Td3", VECTOR, BOX, "")
    assert "has no state" in export_policy(tmp_path / "run", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    ends = [*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()]
    assert [(end.name, end.shape) for end in ends] == [("observation", [3]), ("action", [2])]


def test_readings_that_never_changed_give_finite_actions(tmp_path):
    size = 10_000  # too many for the exporter to add the epsilon to their variances beforehand
    settings = "TrainerConfig.data_transformer_ctor = @ObservationNormalizer"
    save_run(tmp_path / "run", "Td3", spaces.Box(-5, 5, (size,)), BOX, settings)
    weights = newest_checkpoint(tmp_path / "run")["agent"]
    for name, tensor in weights.items():
        if name.endswith(("mean", "variance")):
            tensor.zero_()
    amend_checkpoint(tmp_path / "run", agent=weights)
    export_policy(tmp_path / "run", tmp_path / "a.onnx")
    [action] = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"observation": np.zeros(size, "f")}
    )
    assert np.isfinite(action).all()


@pytest.mark.parametrize(("habit", "words"), [("inverts", "export to a .pt2"), ("", "reads the reward")])
def test_a_policy_that_would_not_act_alike_is_not_written(tmp_path, habit, words):
    save_run(tmp_path / "run", "Unexportable", VECTOR, BOX, f"UnexportableAlgorithm.habit = {habit!r}")
    with pytest.raises(AlfError, match=words):
        export_policy(tmp_path / "run", tmp_path / "a.onnx")
    assert not list(tmp_path.glob("a.*"))


def test_a_missing_extra_is_named_before_the_run_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(AlfError, match=r'pip install ".\[onnx\]"'):
        export_policy("nowhere", tmp_path / "a.onnx")


def test_format_1_still_acts_as_the_printed_usage_says():
    from alf_async.tools.export.onnx_file import usage

    *code, warning = usage(FIXTURE).replace("...", "observation").splitlines()
    assert "HAS STATE" in warning
    names = {"onnxruntime": onnxruntime, "observation": np.float32([1, -2, 0.5])}
    for line in (*code, *code[3:]):  # two steps
        exec(line.strip(), names)
    assert names["action"].tolist() == pytest.approx([2.5, 8.99198], abs=1e-4)
    assert {name: leaf.shape for name, leaf in names["state"].items()} == {
        "state/0": (),
        "state/1": (2,),
        "state/2": (3, 3),
        "state/3": (3, 2),
    }
    facts = json.loads(names["session"].get_modelmeta().custom_metadata_map[FACTS])
    assert facts["version"] == 1 and list(facts) == ["version", "env_steps", "step_interval", "spaces"]


def test_the_manuals_code_acts(tmp_path, monkeypatch):
    shutil.copy(FIXTURE, tmp_path / "policy.onnx")
    monkeypatch.chdir(tmp_path)
    exec(manuals_code("import onnxruntime"), names := {})
    assert BOX.contains(names["outputs"]["action"])
