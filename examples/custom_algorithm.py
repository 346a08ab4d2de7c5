"""An algorithm of your own and its conf in one file: expected SARSA with a softmax policy learns CartPole.

Run it with: python -m alf_async.train --conf examples/custom_algorithm.py
"""

import copy

import torch
from gymnasium import spaces

import alf_async as alf
from alf_async.algorithms import OffPolicyAlgorithm, Update
from alf_async.networks import make_encoder, mlp


class SoftmaxPolicy(alf.Policy):
    """The acting half. The unroller has its own copy, which receives this module's state_dict."""

    def __init__(self, task):
        super().__init__()
        encoder = make_encoder(task.observation_space)
        self.values = torch.nn.Sequential(encoder, mlp(encoder.output_size, (64, 64), task.action_space.n))
        self.register_buffer("temperature", torch.tensor(1.0))  # a buffer, so that it reaches the unroller

    def probabilities(self, observation):
        return (self.values(observation) / self.temperature).softmax(1)

    def rollout_step(self, time_step, state):
        return alf.AlgStep(self.probabilities(time_step.observation).multinomial(1).squeeze(1))

    def predict_step(self, time_step, state):
        return alf.AlgStep(self.values(time_step.observation).argmax(1))


@alf.configurable
class ExpectedSarsa(OffPolicyAlgorithm):
    """The learning half. It sees batches from replay, never the env."""

    compiled_methods = ("update",)  # optional: it then runs as machine code

    def __init__(self, task, learning_rate: float = 1e-3, final_temperature: float = 0.1):
        super().__init__()
        if not isinstance(task.action_space, spaces.Discrete) or task.action_space.start != 0:
            raise alf.ConfError(f"ExpectedSarsa needs Discrete actions from 0, not {task.action_space}.")
        self.policy = SoftmaxPolicy(task)
        self.target = copy.deepcopy(self.policy.values).requires_grad_(False)
        self.learning_rate, self.final_temperature = learning_rate, final_temperature

    def make_optimizers(self):
        return {"values": torch.optim.Adam(self.policy.parameters(), self.learning_rate)}

    def follow_schedule(self, progress):
        self.policy.temperature.fill_(self.final_temperature**progress.fraction)

    def update(self, batch):
        with torch.no_grad():
            probabilities = self.policy.probabilities(batch.next_observation)
            next_value = (probabilities * self.target(batch.next_observation)).sum(1)
            target = batch.reward + batch.discount * next_value
        error = self.policy.values(batch.observation).gather(1, batch.action[:, None]).squeeze(1) - target
        loss = (batch.weight * error.square()).mean()

        self.optimizers["values"].zero_grad()
        loss.backward()
        self.optimizers["values"].step()
        for trailing, weight in zip(self.target.parameters(), self.policy.parameters(), strict=True):
            trailing.lerp_(weight.detach(), 0.02)
        return Update({"loss": loss.detach()}, td_error=error.detach().abs())


alf.config("create_environment", env_name="CartPole-v1")
alf.config("ExpectedSarsa", final_temperature=0.3)
alf.config(
    "TrainerConfig",
    algorithm_ctor=ExpectedSarsa,
    async_unroll=True,
    unroll_step_interval=0.001,  # seconds
    num_env_steps=30_000,
    mini_batch_length=6,  # 5-step returns
)
