"""Several transformers in a row, and the policy that acts through them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from gymnasium import spaces
from torch import nn

from alf_async.core import validation
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import ArraySpec, Space, space_nest, space_specs
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.transformers.transformer import DataTransformer, where
from alf_async.unroll.policy.devices import dtype_on
from alf_async.unroll.policy.masks import MASK, ActionMask, space_beside_legal, with_legal
from alf_async.unroll.policy.policy import Policy, PolicyWrapper

_NO_ACTIONS: Space = spaces.Tuple(())


class TransformerChain(DataTransformer):
    """Applies transformers in order.

    With a history it takes windows, as replay gives them: (observation, prev_action), both with leaves of
    [batch, history + 1, ...].
    """

    def __init__(
        self, observation_space: Space, ctors: Sequence[Callable[..., Any]], action_space: Space = _NO_ACTIONS
    ) -> None:
        super().__init__(observation_space)
        self.stages = nn.ModuleList()
        for ctor in ctors:
            arguments = {"action_space": action_space} if _takes_action_space(ctor) else {}
            stage = ctor(self.observation_space, **arguments)
            if not isinstance(stage, DataTransformer):
                raise ConfError(
                    f"TrainerConfig.data_transformer_ctor gave {type(stage).__name__}, which is not a "
                    "DataTransformer. Subclass alf_async.transformers.DataTransformer."
                )
            self.stages.append(stage)
            self.observation_space = stage.observation_space
        self._observation_history = self.history = remaining = sum(stage.history for stage in self)
        for stage in self:
            if stage.num_actions:
                # A row holds the action that led to it. A history of 0 would get no window at all.
                self.history = max(self.history, remaining + stage.num_actions - 1, 1)
            remaining -= stage.history
        self.num_actions = max((stage.num_actions for stage in self), default=0)
        self.window_space = spaces.Tuple(
            [observation_space, action_space if self.num_actions else _NO_ACTIONS]
        )
        self.traceable = all(stage.traceable for stage in self)
        self.has_statistics = any(_overrides(stage, "update_statistics") for stage in self)
        self.mask, self._carries_legal = ActionMask(space_nest(observation_space), action_space), False

    def carry_legal_choices(self) -> None:
        """Has them read from the env's own `action_mask`, whatever the stages make of that entry."""
        if self.mask.is_given and any(_overrides(stage, "transform_observation") for stage in self):
            self._carries_legal, self.observation_space = True, space_beside_legal(self.observation_space)

    def __iter__(self) -> Iterator[DataTransformer]:
        return cast(Iterator[DataTransformer], iter(self.stages))

    def transform_observation(self, observation: Nest) -> Nest:
        (observation, actions), history = self._split(observation), self._observation_history
        if self._carries_legal:
            newest = map_nest(lambda leaf: leaf[:, -1], observation[MASK]) if history else observation[MASK]
            legal = self.mask.legal({MASK: newest})
        for stage in self:
            observation = _slide(stage, _with_actions(stage, observation, actions, history), history)
            history -= stage.history
        return with_legal(observation, legal) if self._carries_legal else observation

    def transform_reward(self, reward: torch.Tensor) -> torch.Tensor:
        for stage in self:
            reward = stage.transform_reward(reward)
        return reward

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        (observation, actions), history = self._split(observation), self._observation_history
        for stage in self:
            observation = _with_actions(stage, observation, actions, history)
            stage.update_statistics(_steps(observation, history, stage) if history else observation, reward)
            observation, reward = _slide(stage, observation, history), stage.transform_reward(reward)
            history -= stage.history

    def _split(self, window: Nest) -> tuple[Nest, Nest]:
        """Returns as many of a window's observations as the stages need, and all its actions."""
        if not self.history:
            return window, ()
        observation, actions = window
        if spare := self.history - self._observation_history:
            index = slice(spare, None) if self._observation_history else spare
            observation = map_nest(lambda leaf: leaf[:, index], observation)
        return observation, actions


def _takes_action_space(ctor: Any) -> bool:
    while isinstance(ctor, functools.partial):
        ctor = ctor.func
    # A conf's `@scope/Name` is a subclass whose own signature is (*args, **kwargs).
    return "action_space" in validation.signature(ctor.__init__ if inspect.isclass(ctor) else ctor).parameters


def _with_actions(stage: DataTransformer, observation: Nest, actions: Nest, history: int) -> Nest:
    """If `stage` asks for them, pairs each of `history + 1` steps with the actions that led up to it."""
    if not stage.num_actions:
        return observation

    def latest(leaf: torch.Tensor) -> torch.Tensor:
        newest = leaf.shape[1]
        spans = [leaf[:, end - stage.num_actions : end] for end in range(newest - history, newest + 1)]
        return torch.stack(spans, dim=1) if history else spans[0]

    return observation, map_nest(latest, actions)


def _overrides(stage: DataTransformer, method: str) -> bool:
    return getattr(type(stage), method) is not getattr(DataTransformer, method)


def _steps(window: Nest, newest: int, stage: DataTransformer) -> Nest:
    """Returns what `stage` needs of a window in order to transform its step number `newest`."""
    index = slice(newest - stage.history, newest + 1) if stage.history else newest
    return map_nest(lambda leaf: leaf[:, index], window)


def _slide(stage: DataTransformer, window: Nest, history: int) -> Nest:
    """Transforms every step of a window that has enough history. Later stages use up what is left."""
    if history == stage.history:
        return stage.transform_observation(window)
    if not stage.history:
        outputs = stage.transform_observation(map_nest(lambda leaf: leaf.flatten(0, 1), window))
        return map_nest(lambda leaf: leaf.unflatten(0, (-1, history + 1)), outputs)
    steps = [stage.transform_observation(_steps(window, t, stage)) for t in range(stage.history, history + 1)]
    return map_nest(lambda *leaves: torch.stack(leaves, dim=1), *steps)


class TransformedPolicy(PolicyWrapper):
    """Transforms each time step for an inner policy. Its state is (earlier raw steps, inner state).

    Keeping the history raw lets acting and learning run the very same code on the very same windows.
    """

    def __init__(self, transformers: TransformerChain, inner: Policy) -> None:
        super().__init__(inner)
        # Stored fingerprints of trained bases go by the order of the state_dict, in which `inner` is last.
        del self.inner
        self.transformers, self.inner = transformers, inner
        self.traceable = inner.traceable and transformers.traceable

    def initial_state(self, batch_size: int) -> Nest:
        history, device = self.transformers.history, self.iteration.device

        def blank(spec: ArraySpec) -> torch.Tensor:
            dtype = dtype_on(device, getattr(torch, spec.dtype.name))
            return torch.zeros(batch_size, history, *spec.shape, dtype=dtype, device=device)

        frames = map_nest(blank, space_specs(self.transformers.window_space)) if history else ()
        return frames, self.inner.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state[1])

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        frames, inner_state = state
        observation = time_step.observation
        if self.transformers.history:
            first = time_step.step_type == StepType.FIRST
            newest = (observation, time_step.prev_action if self.transformers.num_actions else ())
            observation = map_nest(lambda new, old: _extend(old, new, first), newest, frames)
            frames = map_nest(lambda leaf: leaf[:, 1:], observation)
        time_step = time_step._replace(
            observation=self.transformers.transform_observation(observation),
            reward=self.transformers.transform_reward(time_step.reward),
        )
        step = super().step(method, time_step, inner_state)
        return step._replace(state=(frames, step.state))


def _extend(earlier: torch.Tensor, newest: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """Appends a frame to a history. An episode's first frame also stands in for those before it."""
    newest = newest.unsqueeze(1)
    earlier = where(first.reshape(-1, *[1] * (earlier.ndim - 1)), newest, earlier)
    return torch.cat([earlier, newest], dim=1)
