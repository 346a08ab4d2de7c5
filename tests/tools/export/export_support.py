"""Runs to export, and the actions that the unroller takes with them."""

import re

import gymnasium as gym
import numpy as np
import torch
from fake_policies import CountingAlgorithm, CountingPolicy
from folders import ROOT
from gymnasium import spaces
from internal.config import load_conf
from internal.core import describe_spaces, map_nest
from internal.saved import encode_spaces
from internal.training import RunConf
from run_files import write_checkpoint
from unrollers import SyncUnroller

from alf_async import AlgStep, StepType, configurable, create_algorithm

FACTS = "alf_async.json"  # the name under which an exported file describes itself
VECTOR, IMAGE = spaces.Box(-5, 5, (3,)), spaces.Box(0, 255, (12, 10, 3), np.uint8)
NESTED = spaces.Dict(
    [("pose", VECTOR), ("eye", IMAGE), ("gear", spaces.Tuple([spaces.Discrete(3, start=1)]))]
)
FLAT = spaces.Dict([("pose", VECTOR), ("eye", IMAGE), ("gear", spaces.Discrete(3)), ("goal", VECTOR)])
BOX = spaces.Box(np.float32([-1, 2]), np.float32([3, 9]))
SMALL_BOX = spaces.Box(BOX.low / 10, BOX.high / 10)  # It needs no safe_action, since it looks like no joint.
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
    "xqc_mixed": ("Xqc", VECTOR, MIXED, ""),
    "td3": ("Td3", NESTED, SMALL_BOX, "TrainerConfig.unroll_max_action_change = 0.03"),
    "td3_scalar": ("Td3", VECTOR, spaces.Box(-1, 1, ()), ""),
    "dqn": ("Dqn", IMAGE, spaces.Discrete(6), "TrainerConfig.data_transformer_ctor = @FrameStacker"),
    "ppo_gru": ("Ppo", spaces.Tuple([VECTOR, spaces.MultiBinary(2)]), BOX, "PpoAlgorithm.recurrent = 'gru'"),
}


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
        if name.endswith(("mean", "variance", "most")):
            tensor.uniform_(0.5, 2)
        elif re.search(r"(moments\.\d+|extremes)\.(low|high)$", name):
            tensor.uniform_(*((-3, -0.5) if name.endswith("low") else (2, 3)))
        elif name.endswith("levels.gain"):
            tensor.mul_(torch.empty_like(tensor).uniform_(0.5, 2))
        elif tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5)
    state = {"agent": agent.state_dict(), "counters": {"transitions": 5, "dropped_steps": 0, "updates": 1}}
    state |= {"spaces": describe_spaces(observation_space, action_space)}
    state |= encode_spaces(observation_space, action_space)
    write_checkpoint(root / "checkpoints/step-000000000005.pt", state)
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


class Greedy(CountingPolicy):
    def __init__(self, habit):
        super().__init__()
        self._habit = habit

    def rollout_step(self, time_step, state):
        if self._habit == "branches" and time_step.observation.sum() > 0:
            return AlgStep(time_step.prev_action)
        if self._habit == "inverts":
            return AlgStep(torch.linalg.pinv(time_step.observation)[:2].T)
        return AlgStep(time_step.reward.expand(1, 2))


@configurable
class UnexportableAlgorithm(CountingAlgorithm):
    def __init__(self, task, habit: str = ""):
        super().__init__(task)
        self.policy = Greedy(habit)


def manuals_code(line):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/play.md").read_text(), re.DOTALL)
    return next(code for code in blocks if line in code)
