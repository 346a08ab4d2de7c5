"""DQN with double Q-learning and dueling heads. With several unrollers it is Ape-X (Horgan et al. 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from alf_async.algorithms.actions import DiscreteActions, is_discrete, refuse_action_space
from alf_async.algorithms.algorithm import Batch, OffPolicyAlgorithm, Progress, Task, Update
from alf_async.algorithms.optimization import Target, Tau, UpdateCounter, adam, decay_learning_rate, descend
from alf_async.config import configurable
from alf_async.core.nest import Nest
from alf_async.core.spaces import space_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt, UnitFloat, Widths
from alf_async.networks import make_encoder, mlp
from alf_async.networks.encoders import EncoderCtor, build_encoder
from alf_async.unroll.policy.masks import ActionMask, Legal
from alf_async.unroll.policy.policy import Policy

# By default epsilon falls over this share of the run, or over these steps of a run without an end.
_DECAY_FRACTION = 0.2
_ENDLESS_DECAY_STEPS = 10_000


class QNetwork(nn.Module):
    """Maps observations to action values [batch, branches, choices]."""

    def __init__(
        self, encoder: Any, hidden_sizes: Sequence[int], actions: DiscreteActions, dueling: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.actions = actions
        self.advantage = mlp(encoder.output_size, hidden_sizes, actions.size)
        self.state_value = mlp(encoder.output_size, hidden_sizes, 1) if dueling else None

    def advantages(self, observation: Nest) -> torch.Tensor:
        """Ranks the actions as their values do, without the cost of the dueling head."""
        return self.actions.split(self.advantage(self.encoder(observation)))

    def forward(self, observation: Nest) -> torch.Tensor:
        features = self.encoder(observation)
        advantages = self.actions.split(self.advantage(features))
        if self.state_value is None:
            return advantages
        mean = (advantages * self.actions.uniform).sum(2, keepdim=True)
        branch_share = self.state_value(features).unsqueeze(2) / advantages.shape[1]
        return advantages + (branch_share - mean)


class DqnPolicy(Policy):
    """An env acts at random with the chance `epsilon`, or its entry in `env_epsilons` if that is larger."""

    traceable = True
    epsilon: torch.Tensor
    env_epsilons: torch.Tensor | None  # not in the state_dict, so a run can resume with other unrollers

    def __init__(
        self, network: QNetwork, mask: ActionMask, epsilon: float, env_epsilons: torch.Tensor | None
    ) -> None:
        super().__init__()
        self.network, self.mask = network, mask
        self.register_buffer("epsilon", torch.tensor(float(epsilon)))
        self.register_buffer("env_epsilons", env_epsilons, persistent=False)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        observation, legal = self.mask(time_step.observation)
        scores, epsilon = self.network.advantages(observation), self.epsilon
        if self.env_epsilons is not None:
            epsilon = self.env_epsilons.index_select(0, time_step.env_id).maximum(epsilon).reshape(-1, 1, 1)
        explores = torch.rand_like(scores[:, :1, :1]) < epsilon
        return self._choose(torch.where(explores, torch.rand_like(scores), scores), legal)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        observation, legal = self.mask(time_step.observation)
        return self._choose(self.network.advantages(observation), legal)

    def _choose(self, scores: torch.Tensor, legal: Legal) -> AlgStep:
        actions = self.network.actions
        return AlgStep(actions.to_env(actions.best(actions.only_legal(scores, legal))))


@configurable
class DqnAlgorithm(OffPolicyAlgorithm):
    """Learns discrete actions.

    Args:
        hidden_sizes: The widths of the layers after the encoder, in each dueling stream.
        double: The learning network chooses the next action, and the target network values it.
        dueling: The state's value and the advantages have separate streams.
        huber_delta: Uses the Huber loss with this threshold in place of the squared error.
        target_update_period: Updates between moves of the target. With `target_update_tau = 1` a move is a
            copy.
        initial_epsilon: The chance of a random action at the start.
        final_epsilon: The chance falls to this in a straight line.
        epsilon_decay_steps: How long the fall takes. The default is a fifth of the run, or 10,000 steps if
            it has no end.
        unroller_epsilons: The final chances of the first and the last of several unrollers. None gives them
            all `final_epsilon`.
    """

    policy: DqnPolicy
    trainer_defaults: ClassVar[Mapping[str, Any]] = {"mini_batch_size": 64, "mini_batch_length": 4}
    obeys_action_mask = True
    compiled_methods = ("_update_network",)

    def __init__(
        self,
        task: Task,
        *,
        encoder_ctor: EncoderCtor = make_encoder,
        hidden_sizes: Widths = (128, 128),
        double: bool = True,
        dueling: bool = True,
        gamma: UnitFloat = 0.99,
        learning_rate: PositiveFloat = 5e-4,
        final_learning_rate: NonNegativeFloat | None = None,
        huber_delta: PositiveFloat | None = None,
        target_update_tau: Tau = 0.01,
        target_update_period: PositiveInt = 1,
        initial_epsilon: UnitFloat = 1.0,
        final_epsilon: UnitFloat = 0.05,
        epsilon_decay_steps: PositiveInt | None = None,
        unroller_epsilons: tuple[UnitFloat, UnitFloat] | None = (0.4, 0.4**8),
    ) -> None:
        super().__init__()
        if not is_discrete(task.action_space):
            refuse_action_space("DqnAlgorithm", task.action_space)
        actions = DiscreteActions(task.action_space)
        network = QNetwork(
            build_encoder(encoder_ctor, task.observation_space), hidden_sizes, actions, dueling
        )
        env_epsilons = None
        if task.num_unrollers > 1 and unroller_epsilons is not None:
            first, last = unroller_epsilons
            position = torch.linspace(0, 1, task.num_unrollers).repeat_interleave(task.envs_per_unroller)
            env_epsilons, final_epsilon = first ** (1 - position) * last**position, 0.0
        mask = ActionMask(space_nest(task.observation_space), task.action_space)
        self.policy = DqnPolicy(network, mask, initial_epsilon, env_epsilons)
        self.target = Target(network)
        self.updates = UpdateCounter()

        self.gamma = gamma
        self._double = double
        self._learning_rate, self._final_learning_rate = learning_rate, final_learning_rate
        self._huber_delta = huber_delta
        self._tau, self._target_update_period = target_update_tau, target_update_period
        self._initial_epsilon, self._final_epsilon = initial_epsilon, final_epsilon
        self._epsilon_decay_steps = epsilon_decay_steps

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"q": adam(self.policy.parameters(), self._learning_rate)}

    def follow_schedule(self, progress: Progress) -> None:
        if self.has_head_start:
            decayed = 1.0
        elif self._epsilon_decay_steps is None and progress.fraction > 0:
            decayed = progress.fraction / _DECAY_FRACTION
        else:
            decayed = progress.env_steps / (self._epsilon_decay_steps or _ENDLESS_DECAY_STEPS)
        epsilon = self._initial_epsilon + (self._final_epsilon - self._initial_epsilon) * min(decayed, 1.0)
        self.policy.epsilon.fill_(epsilon if self.is_trained(progress) else 1.0)
        decay_learning_rate(
            self.optimizers["q"], self._learning_rate, self._final_learning_rate, progress.fraction
        )

    def update(self, batch: Batch) -> Update:
        update = self._update_network(batch)
        if self.updates.advance(self._target_update_period):
            self.target.follow(self.policy.network, self._tau)
        return update

    def td_error(self, batch: Batch) -> torch.Tensor:
        return (self._value(batch) - self._value_target(batch)).abs()

    def imitation_loss(self, batch: Batch) -> torch.Tensor:
        """Ranks the actions that were shown above the others, whose values the data cannot tell."""
        network, actions = self.policy.network, self.policy.network.actions
        observation, legal = self.policy.mask(batch.observation)
        scores = actions.only_legal(network.advantages(observation), legal)
        return -actions.log_likelihood(scores, actions.from_env(batch.action)).mean()

    def _update_network(self, batch: Batch) -> Update:
        value, target = self._value(batch), self._value_target(batch)
        if self._huber_delta is None:
            losses = nn.functional.mse_loss(value, target, reduction="none")
        else:
            losses = nn.functional.huber_loss(value, target, reduction="none", delta=self._huber_delta)
        loss = (losses * batch.weight).mean()
        descend(loss, self.optimizers["q"])

        value = value.detach()
        metrics = {"loss": loss.detach(), "value": value.mean(), "epsilon": self.policy.epsilon.clone()}
        return Update(metrics, (value - target).abs())

    def _value(self, batch: Batch) -> torch.Tensor:
        network, (observation, _) = self.policy.network, self.policy.mask(batch.observation)
        return network.actions.value_of(network(observation), network.actions.from_env(batch.action))

    @torch.no_grad()
    def _value_target(self, batch: Batch) -> torch.Tensor:
        network, (observation, legal) = self.policy.network, self.policy.mask(batch.next_observation)
        values = self.target(observation)
        scores = network.advantages(observation) if self._double else values
        best = network.actions.best(network.actions.only_legal(scores, legal))
        return batch.reward + batch.discount * network.actions.value_of(values, best)
