"""The players of a match: trained runs, scripted functions and chance. Each is a joint policy."""

import copy
import dataclasses
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces

from alf_async.algorithms.actions import DiscreteActions, is_discrete
from alf_async.config.conf import Conf, has_saved_conf
from alf_async.core import validation
from alf_async.core.agents import AGENTS, STEPS
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import Space, space_nest
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trained_limits import KeptLimits
from alf_async.runs.trust import NO_TRUST, Trust
from alf_async.training.agent.saved_policy import build_beside
from alf_async.unroll.plant.actions import row_reader
from alf_async.unroll.plant.gate import nest_writer
from alf_async.unroll.policy.joint import step_of_players
from alf_async.unroll.policy.masks import MASK, ActionMask
from alf_async.unroll.policy.policy import CompositePolicy, Policy
from alf_async.unroll.policy.reordering import InTrainedOrder

RANDOM = "random"
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


class Contestant(Protocol):
    @property
    def name(self) -> str: ...

    def policy(self, observation_space: Any, action_space: Any) -> Policy:
        """The unroller calls this, with the joint spaces."""


def read_contestant(name: str, trust: Trust = NO_TRUST) -> Contestant:
    if _is_scripted(name):
        return Scripted(name)
    run = SavedRun.named(name, trust)
    if not run.policies:
        raise ConfError(f"{name} was not trained on a PettingZoo env, so it has nobody to play against.")
    return Trained(name, run.folder, run.kept_limits, run.policy_conf, run.plant, run.weights)


def first_run_with_a_conf(names: Sequence[str]) -> Path:
    """Returns the folder of the player that gives the env."""
    for name in names:
        if not _is_scripted(name) and has_saved_conf(folder := SavedRun.at(name).folder):
            return folder
    raise ConfError("One player must be a run, or a checkpoint in its folder, since its conf gives the env.")


def _is_scripted(name: str) -> bool:
    return name == RANDOM or bool(_FUNCTION.fullmatch(name) and not os.path.exists(from_start(name)))


@dataclasses.dataclass(frozen=True)
class Trained:
    name: str
    folder: Path
    kept_limits: KeptLimits
    conf: Conf
    plant: PlantDescription
    weights: dict[str, Any]

    def require_fit(self, plant: PlantDescription) -> None:
        self.plant.require_fit(plant, f"the player {self.name}", "It was trained on another env.")

    def policy(self, observation_space: Any, action_space: Any) -> Policy:
        if self.plant.misfits(plant := PlantDescription(observation_space, action_space)):
            self.require_fit(plant)
        agent = build_beside(self.conf, self.plant, self.kept_limits.trained)
        agent.load_state_dict(self.weights)
        return InTrainedOrder(agent.current, self.plant)


@dataclasses.dataclass(frozen=True)
class Scripted:
    name: str

    def function(self) -> Callable[..., Any]:
        try:
            found = RandomPlayer if self.name == RANDOM else pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfError(
                f"The player {self.name} cannot be imported: {error}. Write package.module:function, as "
                "seen from the current folder."
            ) from None
        if not callable(found):
            raise ConfError(f"The player {self.name} is {found!r:.100}. Name a function or a class.")
        try:
            observation = () if inspect.isclass(found) else (None,)
            validation.signature(found).bind(*observation, **_asked_for(found, None, None))
        except TypeError as error:
            raise ConfError(
                f"The player {self.name} cannot be called: {error}. A function gets the observation, and it "
                "or a class may also have the parameters `agent` and `action_space`."
            ) from None
        except ValueError:  # native code, without a signature
            pass
        return found

    def policy(self, observation_space: Any, action_space: Any) -> Policy:
        own = {
            agent: Layout(space, action_space[agent]) for agent, space in observation_space[AGENTS].items()
        }
        return _ScriptedPolicy(
            {agent: _Script(self.name, self.function(), agent, layout) for agent, layout in own.items()}
        )


def _asked_for(function: Callable[..., Any], agent: str | None, action_space: Space | None) -> dict[str, Any]:
    offered = {"agent": agent, "action_space": action_space}
    return {key: value for key, value in offered.items() if validation.has_parameter(function, key)}


class RandomPlayer:
    """It keeps to an `action_mask` in the observation, as PettingZoo's board games have."""

    def __init__(self, action_space: Space) -> None:
        self._space = copy.deepcopy(action_space)
        self._space.seed(int(np.random.randint(2**31)))
        self._parts = space_nest(action_space)
        choices = spaces.Tuple(filter(is_discrete, leaves(self._parts)))
        self._choices = DiscreteActions(choices) if len(choices) else None
        self._mask: ActionMask | None = None  # made from the first observation

    def __call__(self, observation: Nest) -> Nest:
        action, choices = self._space.sample(), self._choices
        self._mask = self._mask or ActionMask(observation, self._space)
        if not (choices and self._mask.is_given):
            return action
        legal = self._mask.legal({MASK: map_nest(lambda leaf: torch.tensor(leaf)[None], observation[MASK])})
        logits = choices.only_legal(choices.split(torch.zeros(1, choices.size)), legal)
        chosen = (leaf.numpy()[0] for leaf in choices.to_env(choices.sample(logits)))
        return map_nest(lambda part, drawn: next(chosen) if is_discrete(part) else drawn, self._parts, action)


class _Script:
    """Calls a function, or an instance of a class, for one agent of one env."""

    def __init__(self, name: str, function: Callable[..., Any], agent: str, layout: Layout) -> None:
        asked, is_class = _asked_for(function, agent, layout.action_space), inspect.isclass(function)
        self._call: Callable[..., Any] = function(**asked) if is_class else partial(function, **asked)
        row = layout.example(1)
        self._seen, self._action = layout.view(row, "observation"), layout.view(row, "action")
        self._read = row_reader(layout, row, 0, "observation")
        self._write = nest_writer(f"the action of {name}", layout, row, "action")

    def __call__(self, observation: Nest, is_first: bool) -> Nest:
        if is_first and hasattr(self._call, "reset"):
            self._call.reset()
        map_nest(lambda column, leaf: np.copyto(column, leaf.numpy(force=True)), self._seen, observation)
        self._write(self._call(self._read()))
        return map_nest(lambda column: torch.from_numpy(column.copy()), self._action)


class _ScriptedPolicy(Policy):
    def __init__(self, scripts: Mapping[str, _Script]) -> None:
        super().__init__()
        self._scripts = scripts

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        actions = dict(time_step.prev_action)
        [step_types] = time_step.observation[STEPS]["step_type"].tolist()
        for (agent, script), step_type in zip(self._scripts.items(), step_types, strict=True):
            if step_type >= StepType.FIRST:
                action = script(time_step.observation[AGENTS][agent], step_type == StepType.FIRST)
                actions[agent] = map_nest(lambda leaf, like: leaf.to(like.device), action, actions[agent])
        return AlgStep(actions)


class _Nobody(Policy):
    """Answers the made-up steps on which a policy is tried, for which a script is not written."""

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(time_step.prev_action)


class MatchPolicy(CompositePolicy):
    """The contestants are the players from 1 on. They bring their weights along, so none are sent."""

    def __init__(self, contestants: Sequence[Contestant], observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self._players = [_Nobody(), *(each.policy(observation_space, action_space) for each in contestants)]
        for player in self._players:
            player.eval().requires_grad_(False)

    def initial_state(self, batch_size: int) -> Nest:
        return tuple(player.initial_state(batch_size) for player in self._players)

    def recorded_state(self, state: Nest) -> Nest:
        return ()

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        return step_of_players(
            self._players, method, time_step.observation[STEPS]["player"], time_step, state
        )
