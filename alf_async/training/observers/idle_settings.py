"""Warns of settings that can have no effect."""

import logging
from collections.abc import Iterator

import gymnasium as gym
import numpy as np

from alf_async.algorithms.algorithm import Algorithm
from alf_async.config import registry
from alf_async.config.api import where
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import Agent
from alf_async.training.conf_checks import with_place
from alf_async.training.ending import Ending
from alf_async.training.learners.augmentation import shifted_images
from alf_async.training.learners.hindsight import why_not
from alf_async.training.observer import LiveRun, Observer
from alf_async.training.requirements import rules_of_effect
from alf_async.transformers import DataTransformer
from alf_async.transformers.frozen import FrozenEncoder

_PATIENCE_STEPS = 2000  # of one env, before what has not happened yet is told

_logger = logging.getLogger("alf_async")


class IdleSettings(Observer):
    """Some such settings show at the start, and others only once the env has run for a while."""

    def on_start(self) -> None:
        for warning in (
            *_unmet_needs(self.run.config),
            *_unused_classes(self.run.agent),
            *_skipped_frames(self.run),
            *_nothing_to_shift(self.run),
            *_no_hindsight(self.run),
        ):
            _logger.warning("%s", warning)
        self._absent_keys = self.run.unroller.layout.env_info.keys() - self.run.unroller.layout.info_limits
        self._has_ended, self._steps, self._has_told = self.run.counters.episodes > 0, 0, False

    def on_rows(self, rows: Rows) -> None:
        if self._has_told:
            return
        self._has_ended = self._has_ended or bool((rows["step_type"] == StepType.LAST).any())
        info = self.run.unroller.layout.view(rows, "env_info")
        self._absent_keys = {key for key in self._absent_keys if np.isnan(info[key]).all()}
        self._steps += len(rows)
        if self._steps > _PATIENCE_STEPS * self.run.unroller.num_envs:
            self._tell()

    def on_end(self, ending: Ending) -> None:
        if not (self._has_told or ending.failures or ending.interruption):
            self._tell()

    def _tell(self) -> None:
        self._has_told, config = True, self.run.config
        waiting = {
            "unroll_swap_between_episodes keeps the first weights": config.unroll.swap_between_episodes,
            "eval_on_same_env evaluates nothing": config.eval_on_same_env,
            "record_interval records one endless video": config.record_interval,
        }
        for effect, is_set in waiting.items():
            if is_set and not self._has_ended:
                _logger.warning(
                    "No episode has ended so far. Until one does, TrainerConfig.%s. If the task has no "
                    "episodes, unset that or give the env a TimeLimit.",
                    effect,
                )
        for key in sorted(self._absent_keys):
            _logger.warning("create_environment.info_keys has %r, which no `info` has held so far.", key)


def _unmet_needs(config: TrainerConfig) -> Iterator[str]:
    for rule in rules_of_effect(config):
        if rule.is_broken:
            yield with_place(ConfError(rule.message, setting=rule.setting))


def _skipped_frames(run: LiveRun) -> Iterator[str]:
    options = run.unroller.options
    for part in run.agent.modules() if options.is_in_background and not options.has_slow_base else []:
        if isinstance(part, DataTransformer) and (part.history or part.num_actions):
            yield (
                f"In the background, {type(part).__name__} sees only the steps that the policy is asked "
                "about, and in the learner it sees all. Keep the history in an env wrapper instead, such as "
                "gymnasium's FrameStackObservation."
            )


def _nothing_to_shift(run: LiveRun) -> Iterator[str]:
    """Only a value from the conf is told of, since XQC has one by default."""
    setting, share = "TrainerConfig.image_shift", run.config.image_shift
    spaces = [member.transformers.observation_space for member in run.agent.members.values()]
    if share and where(setting) and not any(shifted_images(space, share) for space in spaces):
        yield _placed(
            setting,
            "has no effect, since the learner sees no image that it would move by a whole pixel. "
            "Images that go to a frozen encoder are not shifted.",
        )


def _no_hindsight(run: LiveRun) -> Iterator[str]:
    """An off-policy learner of an env with goals gives its own reasons."""
    setting, share = "TrainerConfig.hindsight_share", run.config.hindsight_share
    if share and not run.unroller.layout.goal_rules and where(setting):
        yield _placed(setting, "has no effect, since the observation has no achieved_goal and desired_goal.")
    elif share and run.unroller.layout.goal_rules and run.learner.is_on_policy:
        yield why_not("the algorithm is on-policy. XqcAlgorithm would.")


def _unused_classes(agent: Agent) -> Iterator[str]:
    """Wrappers are built in the unroller, so all that can be seen here is whether one could be."""
    environment = EnvironmentConfig()
    listed = [each for each in environment.wrappers if isinstance(each, type)]
    knows_wrappers = not environment.env_factory and len(listed) == len(environment.wrappers)
    for entry in registry.entries():
        kind = entry.target if isinstance(entry.target, type) else object
        if issubclass(kind, gym.Wrapper) and kind.__module__.startswith("alf_async."):
            is_unused = knows_wrappers and not any(issubclass(each, kind) for each in listed)
        else:
            is_part = issubclass(kind, Algorithm | DataTransformer | FrozenEncoder)
            is_unused = is_part and not any(isinstance(part, kind) for part in agent.modules())
        if is_unused:
            for name in entry.parameters:
                if registry.scopes_binding(entry.selector, name):
                    yield _placed(
                        f"{entry.name}.{name}", f"has no effect, since the run has no {entry.name}."
                    )


def _placed(setting: str, complaint: str) -> str:
    return f"{f'{place}: ' if (place := where(setting)) else ''}{setting} {complaint}"
