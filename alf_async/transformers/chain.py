"""Several transformers in a row, and the policy that acts through them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import ArraySpec, Space, space_specs
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.transformers.transformer import DataTransformer
from alf_async.unroll.policy import Policy


class TransformerChain(DataTransformer):
    """Applies transformers in order. Its history is the sum of theirs."""

    def __init__(self, observation_space: Space, ctors: Sequence[Callable[..., Any]]) -> None:
        super().__init__(observation_space)
        self.raw_space = observation_space
        self.stages = nn.ModuleList()
        for ctor in ctors:
            stage = ctor(self.observation_space)
            if not isinstance(stage, DataTransformer):
                raise ConfError(
                    f"TrainerConfig.data_transformer_ctor gave {type(stage).__name__}, which is not a "
                    "DataTransformer. Subclass alf_async.transformers.DataTransformer."
                )
            self.stages.append(stage)
            self.observation_space = stage.observation_space
        self.history = sum(stage.history for stage in self)
        self.traceable = all(stage.traceable for stage in self)
        self.has_statistics = any(_overrides(stage, "update_statistics") for stage in self)

    def __iter__(self) -> Iterator[DataTransformer]:
        return cast(Iterator[DataTransformer], iter(self.stages))

    def transform_observation(self, observation: Nest) -> Nest:
        history = self.history
        for stage in self:
            observation = _slide(stage, observation, history)
            history -= stage.history
        return observation

    def transform_reward(self, reward: torch.Tensor) -> torch.Tensor:
        for stage in self:
            reward = stage.transform_reward(reward)
        return reward

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        history = self.history
        for stage in self:
            stage.update_statistics(_steps(observation, history, stage) if history else observation, reward)
            observation, reward = _slide(stage, observation, history), stage.transform_reward(reward)
            history -= stage.history


def _overrides(stage: DataTransformer, method: str) -> bool:
    return getattr(type(stage), method) is not getattr(DataTransformer, method)


def _steps(window: Nest, newest: int, stage: DataTransformer) -> Nest:
    """What `stage` needs of a window in order to transform its step number `newest`."""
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


class TransformedPolicy(Policy):
    """Transforms each time step for an inner policy. Its state is (earlier raw observations, inner state).

    Keeping the history raw lets acting and learning run the very same code on the very same windows.
    """

    def __init__(self, transformers: TransformerChain, inner: Policy) -> None:
        nn.Module.__init__(self)  # without counters of its own: it shows those of `inner`
        self.transformers = transformers
        self.inner = inner
        self.traceable = inner.traceable and transformers.traceable

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name) if name in ("iteration", "env_steps") else super().__getattr__(name)

    def initial_state(self, batch_size: int) -> Nest:
        history = self.transformers.history

        def blank(spec: ArraySpec) -> torch.Tensor:
            dtype = getattr(torch, spec.dtype.name)
            return torch.zeros(batch_size, history, *spec.shape, dtype=dtype, device=self.iteration.device)

        frames = map_nest(blank, space_specs(self.transformers.raw_space)) if history else ()
        return frames, self.inner.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state[1])

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._step(self.inner.rollout_step, time_step, state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._step(self.inner.predict_step, time_step, state)

    def _step(self, act: Callable[[TimeStep, Nest], AlgStep], time_step: TimeStep, state: Nest) -> AlgStep:
        frames, inner_state = state
        observation = time_step.observation
        if self.transformers.history:
            first = time_step.step_type == StepType.FIRST
            observation = map_nest(lambda new, old: _extend(old, new, first), observation, frames)
            frames = map_nest(lambda leaf: leaf[:, 1:], observation)
        time_step = time_step._replace(
            observation=self.transformers.transform_observation(observation),
            reward=self.transformers.transform_reward(time_step.reward),
        )
        step = act(time_step, inner_state)
        return step._replace(state=(frames, step.state))


def _extend(earlier: torch.Tensor, newest: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """Appends a frame to a history. An episode's first frame also stands in for those before it."""
    newest = newest.unsqueeze(1)
    earlier = torch.where(first.reshape(-1, *[1] * (earlier.ndim - 1)), newest, earlier)
    return torch.cat([earlier, newest], dim=1)
