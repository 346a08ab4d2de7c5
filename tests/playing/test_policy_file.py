"""An exported policy gives the actions that the unroller does."""

import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from fake_policies import CountingAlgorithm, CountingPolicy
from gymnasium import spaces
from unrollers import SyncUnroller

from alf_async import AlfError, AlgStep, StepType
from alf_async.config import configurable
from alf_async.config.conf import load_conf
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import describe_spaces
from alf_async.playing.policy_file import FACTS, export_policy
from alf_async.playing.trained_run import TrainedRun
from alf_async.storage.checkpoints import Checkpoints, encode_spaces
from alf_async.training.from_conf import RunConf, create_algorithm

FIXTURE = Path(__file__).parents[1] / "fixtures/policy_1.pt2"
VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (12, 10, 3), np.uint8)
NESTED = spaces.Dict(
    [("pose", VECTOR), ("eye", IMAGE), ("gear", spaces.Tuple([spaces.Discrete(3, start=1)]))]
)
FLAT = spaces.Dict([("pose", VECTOR), ("eye", IMAGE), ("gear", spaces.Discrete(3)), ("goal", VECTOR)])
BOX = spaces.Box(np.float32([-1, 2]), np.float32([3, 9]))
MIXED = spaces.Dict(
    [("move", BOX), ("grip", spaces.Discrete(3, start=-1)), ("lights", spaces.MultiBinary(2))]
)
ALL = "TrainerConfig.data_transformer_ctor = [@ObservationNormalizer, @FrameStacker, @ActionHistory]"
LIMITED = "TrainerConfig.unroll_max_action_change = [0.05, 0.5]\ncreate_environment.safe_action = [0.5, 4]"

COMMON = {
    "sac": ("Sac", VECTOR, BOX, f"{ALL}\n{LIMITED}"),
    "xqc": ("Xqc", NESTED, BOX, f"{ALL}\n{LIMITED}"),
    "ppo_lstm": ("Ppo", FLAT, MIXED, f"{ALL}\nPpoAlgorithm.recurrent = 'lstm'"),
}
RARE = {
    "sac_discrete": ("Sac", spaces.Discrete(7), spaces.MultiDiscrete([3, 5]), ALL),
    "sac_integers": (
        "Sac",
        spaces.Box(-5, 5, (2, 2), np.float64),
        spaces.Box(-40, 40, (2, 1), np.int32),
        ALL,
    ),
    "td3": ("Td3", NESTED, BOX, "TrainerConfig.unroll_max_action_change = 0.3"),
    "td3_scalar": ("Td3", VECTOR, spaces.Box(-1, 1, ()), ""),
    "dqn": ("Dqn", IMAGE, spaces.Discrete(6), "TrainerConfig.data_transformer_ctor = @FrameStacker"),
    "ppo_gru": ("Ppo", spaces.Tuple([VECTOR, spaces.MultiBinary(2)]), BOX, "PpoAlgorithm.recurrent = 'gru'"),
}

# As docs/play.md has it. Flat dicts come in another order than the space's.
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


class Dice(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self._age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._age += 1
        return self.observation_space.sample(), 1.0, False, self._age == 7, {}


def save_run(root, algorithm, observation_space, action_space, settings):
    """With random weights and statistics, so that each of them shows in the actions."""
    root.mkdir()
    (path := root / "conf.gin").write_text(
        f"TrainerConfig.algorithm_ctor = @{algorithm}Algorithm\n{settings}"
    )
    (conf := load_conf(path)).save(root)
    torch.manual_seed(0)
    agent = create_algorithm(observation_space, action_space)
    for name, tensor in agent.state_dict().items():
        if name.endswith(("mean", "variance")):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5)
    state = {"agent": agent.state_dict(), "counters": {"transitions": 5, "dropped_steps": 0}}
    state |= {"spaces": describe_spaces(observation_space, action_space)}
    (checkpoints := Checkpoints(root)).save(state | encode_spaces(observation_space, action_space), 5, False)
    checkpoints.wait()
    return RunConf(conf), agent


def unroll(run_conf, agent, *env_spaces):
    """Each step that the policy answered: whether it was a first one, the observation and the action."""
    spec = run_conf.spec().with_options(greedy=True)
    with SyncUnroller(lambda: Dice(*env_spaces), spec.policy_factory, **vars(spec.options)) as unroller:
        unroller.update_parameter(agent)
        rows = unroller.gather_unroll_results(23).rows
    views = (unroller.layout.view(rows, "observation"), unroller.layout.view(rows, "action"))
    return [
        (kind == StepType.FIRST, *map_nest(lambda leaf, at=index: torch.tensor(np.array(leaf[at])), views))
        for index, kind in enumerate(rows["step_type"].tolist())
        if kind != StepType.LAST
    ]


@pytest.mark.parametrize("cases", [COMMON, RARE], ids=["common", "rare"])
def test_torch_alone_gives_the_unrollers_actions(cases, tmp_path, runs):
    expected = {}
    for name, case in cases.items():
        steps = unroll(*save_run(tmp_path / name, *case), *case[1:3])
        export_policy(TrainedRun(tmp_path / name, None), path := tmp_path / f"{name}.pt2")
        torch.save([step[:2] for step in steps], f"{path}.in")
        expected[str(path)] = [step[2] for step in steps]
        assert str(Path(__file__).parents[2]).encode() not in path.read_bytes()
    runs.script(ALONE.replace("sys.argv[1:]", repr(list(expected)))).finish()
    for path, actions in expected.items():
        torch.testing.assert_close(torch.load(f"{path}.out"), actions, atol=1e-4, rtol=1e-4)
        assert len({str(leaves(action)) for action in actions}) > 2, path


class Greedy(CountingPolicy):
    def __init__(self, habit):
        super().__init__()
        self._habit = habit

    def rollout_step(self, time_step, state):
        if self._habit == "branches" and time_step.observation.sum() > 0:
            return AlgStep(time_step.prev_action)
        return AlgStep(time_step.reward.expand(1, 2))


@configurable
class UnexportableAlgorithm(CountingAlgorithm):
    def __init__(self, task, habit: str = ""):
        super().__init__(task)
        self.policy = Greedy(habit)


@pytest.mark.parametrize(("habit", "words"), [("branches", "pure tensor code"), ("", "reads the reward")])
def test_a_policy_that_would_act_differently_is_not_written(tmp_path, habit, words):
    save_run(tmp_path / "run", "Unexportable", VECTOR, BOX, f"UnexportableAlgorithm.habit = {habit!r}")
    with pytest.raises(AlfError, match=words):
        export_policy(TrainedRun(tmp_path / "run", None), tmp_path / "a.pt2")
    assert not list(tmp_path.glob("a.*"))


def test_format_1_still_acts():
    files = {FACTS: ""}
    program = torch.export.load(FIXTURE, extra_files=files)
    action, _ = program.module()(torch.tensor([1.0, -2.0, 0.5]), program.example_inputs[0][1])
    assert json.loads(files[FACTS])["version"] == 1
    assert action.tolist() == pytest.approx([-0.98, 8.95075], abs=1e-4)


def test_the_manuals_code_acts(tmp_path, monkeypatch, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (FIXTURE.parents[2] / "docs/play.md").read_text(), re.DOTALL)
    shutil.copy(FIXTURE, tmp_path / "policy.pt2")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert BOX.contains(names["action"].detach().numpy())
    assert "grad_fn" not in capsys.readouterr().out
