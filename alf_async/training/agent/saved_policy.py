"""Another run's policy, built beside the conf that is loaded: as a base policy, or to start from."""

import dataclasses
import functools
import logging
from collections.abc import Callable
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
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import from_start
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.steps import StepType
from alf_async.runs.checkpoints import Checkpoints, decode_spaces, has_learned, read_checkpoint
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.build import build_agent
from alf_async.training.agent.steps import step_size
from alf_async.training.agent.stored_plant import plant_of_checkpoint
from alf_async.training.agent.trained_limits import TrainedLimits
from alf_async.training.agent.trust import NO_TRUST, Trust, as_conf, text_without_code
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.base_actions import Base
from alf_async.unroll.plant.change_limit import range_of
from alf_async.unroll.policy.call import PolicyCall
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.reordering import InTrainedOrder
from alf_async.unroll.policy.residual import largest_correction
from alf_async.unroll.policy.runner import RunnerParts
from alf_async.unroll.policy.trials import choose_runner, wait_for_answer
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.start import RUNNER_FACTORIES


def read_run(name: str) -> tuple[dict[str, Any], Path]:
    """The checkpoint of that file, or the newest of that run, and the run's folder."""
    path = from_start(name)
    if not (name and path.exists()):
        raise ConfError(f"There is no {path if name else 'name'}. Give a run's folder, or a checkpoint.")
    try:
        if not path.is_dir():
            return read_checkpoint(path), path.parent.parent
        folder = path.parent if path.name == "checkpoints" and not (path / path.name).exists() else path
        return Checkpoints(folder).read_chosen(None), folder
    except StorageError as error:
        raise ConfError(f"{error}. Is it a checkpoint that alf_async wrote?") from None


def read_trained(name: str, setting: str) -> tuple[dict[str, Any], Path]:
    """As `read_run`, of one that has learned something."""
    try:
        checkpoint, folder = read_run(name)
    except ConfError as error:
        raise ConfError(f"{setting}: {error}", setting=setting) from None
    if not has_learned(checkpoint):
        raise ConfError(
            f"{setting}: {from_start(name)} has learned nothing. To learn from its steps, name it as "
            "prior_data.",
            setting=setting,
        )
    return checkpoint, folder


def conf_of(checkpoint: dict[str, Any], folder: Path, trust: Trust) -> Conf:
    """One that builds its policy. It runs none of the user's code, unless it must and the run is trusted."""
    if text := checkpoint.get("policy_conf"):
        return as_conf(text)
    return trust.admit(Conf.load_saved(folder), folder, "to build its policy")


def build_beside(conf: Conf, checkpoint: dict[str, Any]) -> Agent:
    """An untrained agent of that conf and those spaces. The conf in force stays so."""
    observation_space, action_space = decode_spaces(checkpoint)
    steps = TrainedLimits.read(checkpoint.get("limits")).steps(action_space)
    with LOADER.set_aside(), torch.random.fork_rng(devices=[]):
        conf.apply()
        return build_agent(TrainerConfig(), observation_space, action_space, 1, steps)


@dataclasses.dataclass(eq=False)
class TrainedBase(Base):
    """A run's greedy policy. `stored` is all of it in plain values, which a checkpoint can hold."""

    stored: dict[str, Any]

    @classmethod
    def read(cls, name: str, trust: Trust = NO_TRUST) -> "TrainedBase":
        checkpoint, folder = read_trained(name, "TrainerConfig.base_policy")
        if "residual.share" in checkpoint["agent"]:
            raise ConfError(
                f"The base_policy {name} is itself a correction of a base. Name it as init_from instead, and "
                "give the base that it had.",
                setting="base_policy",
            )
        conf = conf_of(checkpoint, folder, trust)
        agent = build_beside(conf, checkpoint)
        agent.load_state_dict(checkpoint["agent"])
        stored = {key: checkpoint.get(key) for key in ("spaces", "spaces_json")}
        stored["policy_conf"] = checkpoint.get("policy_conf") or text_without_code(conf)
        stored["limits"] = dataclasses.asdict(TrainedLimits.of(checkpoint, folder, trust))
        stored["step_interval"] = plant_of_checkpoint(checkpoint, folder).step_interval
        stored["conf"] = None if stored["policy_conf"] else dataclasses.asdict(conf)
        logging.getLogger("alf_async").info("The base policy is that of %s.", from_start(name))
        return cls({**stored, "name": name, "weights": dict(agent.policy.state_dict())})

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainedBase, (self.stored,)

    @property
    def limits(self) -> TrainedLimits:
        """There are none in the checkpoints of a correction that was learned without its base's limits."""
        return TrainedLimits.read(self.stored.get("limits"))

    @property
    def plant(self) -> PlantDescription:
        plant = plant_of_checkpoint(self.stored)
        return dataclasses.replace(plant, step_interval=self.stored.get("step_interval", plant.step_interval))

    @property
    def conf(self) -> Conf:
        """It may run code. Whoever reads `stored` from somebody else's checkpoint must have it admitted."""
        if not (saved := self.stored["conf"]):
            return as_conf(self.stored["policy_conf"])
        conf = Conf(saved["path"], tuple(saved["overrides"]), ConfTexts(**saved["kept"]))
        return conf if (text := text_without_code(conf)) is None else as_conf(text)

    def require_fit(self, plant: PlantDescription) -> None:
        fix = "Use the wrappers that it was trained with."
        self.plant.require_fit(plant, f"the base_policy {self.stored['name']}", fix, "base_policy")

    def require_filter(self, options: UnrollOptions) -> None:
        self.limits.require_filter(options, self.stored["name"], "base_policy")

    def kept_in(self, options: UnrollOptions) -> UnrollOptions:
        """With its limits. A correction of a step adds up, so its scale is a share of the step's."""
        options, space = self.limits.kept_in(options, self.stored["name"]), decode_spaces(self.stored)[1]
        if not (self.limits.takes_steps and isinstance(space, spaces.Box) and np.any(options.residual_scale)):
            return options
        step, half = step_size(space, self.limits.steps(space)[()]), np.maximum(range_of(space) / 2, 1e-30)
        scale = largest_correction(space, options.residual_scale) / half * (step / half)
        return dataclasses.replace(options, residual_scale=scale.ravel().tolist())

    @functools.cached_property
    def policy(self) -> Policy:
        policy = build_beside(self.conf, self.stored).policy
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
