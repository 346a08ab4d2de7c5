"""The acting half of a Stable-Baselines3 model."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy

from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Space
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.integrations.sb3_checks import check_env
from alf_async.policy.policy import Policy


class Sb3Policy(Policy):
    """Explores in one env as the model does under `learn`."""

    random_share: torch.Tensor  # the chance of a uniform action: 1 before learning_starts, then DQN's epsilon

    def __init__(self, networks: BasePolicy, noise: ActionNoise | None) -> None:
        super().__init__()
        self.networks = networks
        self._noise = noise
        self.register_buffer("random_share", torch.tensor(0.0, dtype=torch.float64))

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        networks = self.networks
        if np.random.rand() < self.random_share.item():
            action = np.array([networks.action_space.sample()])
        else:
            action, _ = networks.predict(map_nest(lambda leaf: leaf.numpy(force=True), time_step.observation))
        if self._noise is not None and isinstance(networks.action_space, spaces.Box):
            if time_step.step_type.item() == StepType.FIRST:
                self._noise.reset()
            action = networks.unscale_action(np.clip(networks.scale_action(action) + self._noise(), -1, 1))
        return AlgStep(action)


def acting_policy_factory(model: OffPolicyAlgorithm) -> Callable[..., Sb3Policy]:
    """Holds no reference to the model, whose env and replay buffer must not travel to the unroller."""
    policy_class, keywords, noise = model.policy_class, model.policy_kwargs, model.action_noise
    observation_space, action_space = model.observation_space, model.action_space

    def build(env_observations: Space, env_actions: Space, *, num_envs: int) -> Sb3Policy:
        check_env(env_observations, env_actions, num_envs, (observation_space, action_space))
        # Else every run that continues one saved model would draw the same random actions.
        action_space.seed(np.random.randint(2**31))
        return Sb3Policy(policy_class(observation_space, action_space, lambda _: 0.0, **keywords), noise)

    return build
