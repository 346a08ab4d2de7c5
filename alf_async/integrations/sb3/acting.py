"""The policy that acts for a Stable-Baselines3 model in the unroller, with the model's own exploration."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Space
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.integrations.sb3.checks import check_env
from alf_async.integrations.sb3.normalizer import VecNormalizeCopy
from alf_async.unroll.policy.policy import Policy


@dataclass
class SdeSchedule:
    """Says when state-dependent exploration (gSDE) draws a new noise matrix.

    It does so at the start of each rollout, and every `sample_freq` steps within it. Rollouts are counted
    here, on the env's steps, since the learner's own begin late when it lags.
    """

    train_freq: TrainFreq
    sample_freq: int
    _steps: int = 0  # the steps of this rollout
    _episodes: int = 0  # the episodes that have ended in this rollout

    def advance(self, begins_episode: bool) -> bool:
        """Counts a step, and returns whether its action needs a new matrix."""
        self._episodes += begins_episode and self._steps > 0
        collected = self._steps if self.train_freq.unit == TrainFrequencyUnit.STEP else self._episodes
        if collected >= self.train_freq.frequency:
            self._steps = self._episodes = 0
        is_due = self._steps % self.sample_freq == 0 if self.sample_freq > 0 else self._steps == 0
        self._steps += 1
        return is_due


class Sb3Policy(Policy):
    """Explores in one env as the model does under `learn`."""

    random_share: torch.Tensor  # the chance of a uniform action: 1 before learning_starts, then DQN's epsilon
    has_weights: torch.Tensor  # It is False in the unroller's trial steps, before the env moves.

    def __init__(
        self,
        networks: BasePolicy,
        normalizer: VecNormalizeCopy,
        noise: ActionNoise | None = None,
        sde_schedule: SdeSchedule | None = None,
    ) -> None:
        super().__init__()
        self.networks, self.normalizer = networks, normalizer
        self._noise, self._sde_schedule = noise, sde_schedule
        self.register_buffer("has_weights", torch.tensor(False))
        self.register_buffer("random_share", torch.tensor(0.0, dtype=torch.float64))

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        networks, step_type = self.networks, int(time_step.step_type.item())
        if self._needs_sde_matrix(step_type):
            # The matrix is no part of the state_dict, so it outlasts swaps of the weights.
            networks.actor.reset_noise()  # type: ignore[union-attr, operator]
        if np.random.rand() < self.random_share.item():
            action = np.array([networks.action_space.sample()])
        else:
            observation = map_nest(lambda leaf: leaf.numpy(force=True), time_step.observation)
            action, _ = networks.predict(self.normalizer.normalize(observation))
        if self._noise is not None and isinstance(networks.action_space, spaces.Box):
            if step_type == StepType.FIRST:
                self._noise.reset()
            action = networks.unscale_action(np.clip(networks.scale_action(action) + self._noise(), -1, 1))
        return AlgStep(action)

    def _needs_sde_matrix(self, step_type: int) -> bool:
        if self._sde_schedule is None:
            return False
        if not self.has_weights:
            return True
        # A vector env asks for an action at LAST too, and ignores it.
        return step_type != StepType.LAST and self._sde_schedule.advance(step_type == StepType.FIRST)


def acting_policy_factory(model: OffPolicyAlgorithm) -> Callable[..., Sb3Policy]:
    """Returns a function that builds the model's acting policy in the unroller.

    The function holds no reference to the model, whose env and replay buffer must not travel there.
    """
    policy_class, keywords, noise = model.policy_class, model.policy_kwargs, model.action_noise
    observation_space, action_space = model.observation_space, model.action_space
    normalizer = VecNormalizeCopy(model.get_vec_normalize_env())
    assert isinstance(model.train_freq, TrainFreq)
    sde_schedule = SdeSchedule(model.train_freq, model.sde_sample_freq) if model.use_sde else None

    def build(env_observations: Space, env_actions: Space, *, num_envs: int) -> Sb3Policy:
        normalized = normalizer.normalized_space(env_observations)
        check_env(normalized, env_actions, num_envs, (observation_space, action_space))
        # Without this, every run that continues one saved model would draw the same random actions.
        action_space.seed(np.random.randint(2**31))
        networks = policy_class(observation_space, action_space, lambda _: 0.0, **keywords)
        return Sb3Policy(networks, copy.deepcopy(normalizer), noise, copy.copy(sde_schedule))

    return build
