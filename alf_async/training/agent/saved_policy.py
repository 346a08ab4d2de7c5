"""Builds a saved run's agent, fills an agent with its weights, and makes a base policy of it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from alf_async.config.conf import Conf
from alf_async.config.loader import LOADER
from alf_async.config.texts import ConfTexts
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import differences
from alf_async.core.steps import StepType
from alf_async.runs.saved_run import SavedRun, plant_in
from alf_async.runs.trained_limits import KeptLimits, TrainedLimits, keep_limits
from alf_async.runs.trust import NO_TRUST, Trust, checked_policy_conf, text_without_code
from alf_async.training.agent.agent import Agent, build_agent
from alf_async.training.agent.steps import is_mark, step_size
from alf_async.unroll.options import TrainerOptions, UnrollOptions
from alf_async.unroll.plant.base_actions import Base
from alf_async.unroll.plant.change_limit import range_of
from alf_async.unroll.policy.call import PolicyCall
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.reordering import InTrainedOrder
from alf_async.unroll.policy.residual import largest_correction
from alf_async.unroll.policy.runner import RunnerParts
from alf_async.unroll.policy.trials import choose_runner, wait_for_answer
from alf_async.unroll.policy.upgrading import upgraded
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.start import RUNNER_FACTORIES

# These settings may name a run. A checkpoint then holds that run's policy, under this key.
TRAINED_RUNS = {"base_policy": "trained_base", "fallback_policy": "trained_fallback"}
# A state_dict has each of these keys exactly if its run had that setting.
_KEYS_OF_SETTINGS = {
    "base_policy": "residual.share",
    "frozen_encoder": "frozen_encoder.digest",
    "self_play_pool": "pool.added",
}


def build_beside(conf: Conf, plant: PlantDescription, limits: TrainedLimits) -> Agent:
    """Builds an untrained agent of another conf. The conf that is in force stays so."""
    steps = limits.steps(plant.action_space)
    with LOADER.set_aside(), torch.random.fork_rng(devices=[]):
        conf.apply()
        return build_agent(TrainerConfig(), plant.observation_space, plant.action_space, 1, steps)


def load_weights(agent: Agent, run: SavedRun, fix: str) -> None:
    """Refuses an agent that is not built as the run's was. `fix` tells the user what to do then."""
    stored, own = upgraded(run.weights, agent), agent.state_dict()
    if not run.has_learned:  # Such weights serve for steps and for whole positions alike.
        stored = {key: value for key, value in stored.items() if not is_mark(key)}
        stored |= {key: value for key, value in own.items() if is_mark(key)}
    old, new = (
        {name: repr(agents) for name, agents in each.items()} for each in (run.policies, policies_of(agent))
    )
    require_same("agent_policies", old, new, run.folder, fix)
    for setting, key in _KEYS_OF_SETTINGS.items():
        if (key in stored) != (key in own):
            had, has = ("a", "none") if key in stored else ("no", "one")
            raise ConfError(
                f"The run in {run.folder} had {had} TrainerConfig.{setting}, and the conf has {has}. {fix}"
            )
    require_same("networks", shapes_of(stored), shapes_of(own), run.folder, fix)
    agent.load_state_dict(stored)


def require_same(what: str, stored: dict[str, str], now: dict[str, str], root_dir: Path, fix: str) -> None:
    if lines := differences(stored, now, "the run", "the conf"):
        listing = "\n  ".join(lines)
        raise ConfError(f"The conf's {what} do not fit the run in {root_dir}:\n  {listing}\n{fix}")


def policies_of(agent: Agent) -> dict[str, list[str]]:
    """Returns the agents of each policy, if the env has several."""
    return {name: list(member.acts_for) for name, member in agent.members.items() if name}


def shapes_of(state_dict: dict[str, Any]) -> dict[str, str]:
    return {key: str(list(getattr(value, "shape", ()))) for key, value in state_dict.items()}


@dataclasses.dataclass(eq=False)
class TrainedBase(Base):
    """A run's greedy policy. `stored` is all of it in plain values, which a checkpoint can hold."""

    stored: dict[str, Any]
    setting: str = "base_policy"  # the one that names it

    @classmethod
    def read(cls, name: str, trust: Trust = NO_TRUST, setting: str = "base_policy") -> "TrainedBase":
        run = SavedRun.named(name, trust, f"TrainerConfig.{setting}")
        if run.corrects_a_base:
            fix = " Name it as init_from instead, and give the base that it had." * (setting == "base_policy")
            raise ConfError(f"The {setting} {name} is itself a correction of a base.{fix}", setting=setting)
        agent = build_beside(conf := run.policy_conf, run.plant, run.limits)
        agent.load_state_dict(run.weights)
        stored = {key: run.checkpoint.get(key) for key in ("spaces", "spaces_json")}
        stored["policy_conf"] = run.checkpoint.get("policy_conf") or text_without_code(conf)
        stored["limits"] = dataclasses.asdict(run.limits)
        stored["step_interval"] = run.plant.step_interval
        stored["conf"] = None if stored["policy_conf"] else dataclasses.asdict(conf)
        logging.getLogger("alf_async").info(
            "The %s is that of %s.", setting.replace("_", " "), from_start(name)
        )
        return cls({**stored, "name": name, "weights": dict(agent.policy.state_dict())}, setting)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedBase, (self.stored, self.setting)

    @property
    def limits(self) -> TrainedLimits:
        """There are none in the checkpoints of a correction that was learned without its base's limits."""
        return TrainedLimits.read(self.stored.get("limits"))

    @functools.cached_property
    def plant(self) -> PlantDescription:
        plant = plant_in(self.stored)
        return dataclasses.replace(plant, step_interval=self.stored.get("step_interval", plant.step_interval))

    @property
    def conf(self) -> Conf:
        """It may run code. Whoever reads `stored` from somebody else's checkpoint must have it admitted."""
        if not (saved := self.stored["conf"]):
            return checked_policy_conf(self.stored["policy_conf"])
        conf = Conf(saved["path"], tuple(saved["overrides"]), ConfTexts(**saved["kept"]))
        return conf if (text := text_without_code(conf)) is None else checked_policy_conf(text)

    def require_fit(self, plant: PlantDescription) -> None:
        fix = "Use the wrappers that it was trained with."
        self.plant.require_fit(plant, f"the {self.setting} {self.stored['name']}", fix, self.setting)

    @property
    def kept_limits(self) -> KeptLimits:
        return KeptLimits(self.limits, self.stored["name"], self.plant.action_space, self.setting)

    def placed_in(self, options: UnrollOptions) -> UnrollOptions:
        """Corrections of a step add up, so they get a share of a step."""
        changes: dict[str, Any] = {self.setting: self}
        options, space = dataclasses.replace(options, **changes), self.plant.action_space
        is_corrected = self.setting == "base_policy" and np.any(options.residual_scale)
        if not (is_corrected and self.limits.takes_steps and isinstance(space, spaces.Box)):
            return options
        step, half = step_size(space, self.limits.steps(space)[()]), np.maximum(range_of(space) / 2, 1e-30)
        scale = largest_correction(space, options.residual_scale) / half * (step / half)
        return dataclasses.replace(options, residual_scale=scale.ravel().tolist())

    @functools.cached_property
    def policy(self) -> Policy:
        policy = build_beside(self.conf, self.plant, self.limits).policy
        policy.load_state_dict(self.stored["weights"])
        return InTrainedOrder(policy, self.plant).eval().requires_grad_(False)

    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        # Each unroller comes here, before the trainer knows the spaces. The rest is told once, by that.
        if self.plant.misfits(plant := PlantDescription.of(layout)):
            self.require_fit(plant)
        policy, time_step, cpu = self.policy, layout.time_step(row), torch.device("cpu")
        loader = WeightsLoader(policy, WeightsLayout.of(policy), [], cpu)
        parts = RunnerParts(PolicyCall(policy, time_step, True, cpu), time_step, loader)
        runner, _ = choose_runner(parts, RUNNER_FACTORIES, layout)
        runner.start(None)
        is_nested = not isinstance(time_step.prev_action, np.ndarray)

        def control() -> Nest:
            if time_step.step_type.item() == StepType.FIRST:
                runner.reset_state(np.zeros(1, np.int64))
            actions = wait_for_answer(runner).actions
            remaining = iter(actions)
            return map_nest(lambda _: next(remaining), time_step.prev_action) if is_nested else actions[0]

        return control


def read_trained_runs(
    options: TrainerOptions, checkpoint: Mapping[str, Any], trust: Trust
) -> dict[str, TrainedBase]:
    """Returns them by setting. What the `checkpoint` holds of a run wins, since that run may have gone on."""
    found = {}
    for setting, key in TRAINED_RUNS.items():
        if isinstance(name := getattr(options, setting), str):
            is_kept = (kept := checkpoint.get(key)) and from_start(kept["name"]).resolve() == from_start(
                name
            ).resolve()
            found[setting] = (
                TrainedBase(kept, setting) if kept and is_kept else TrainedBase.read(name, trust, setting)
            )
    return found


def with_trained_runs(
    options: UnrollOptions,
    runs: Collection[TrainedBase],
    others: Sequence[KeptLimits] = (),
    needs_code: bool = True,
) -> UnrollOptions:
    """Puts each run in place of its name, with its limits. The other arguments go to `keep_limits`."""
    options = keep_limits(options, [*(run.kept_limits for run in runs), *others], needs_code)
    for run in runs:
        options = run.placed_in(options)
    return options
