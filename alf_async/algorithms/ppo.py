"""Proximal policy optimisation (Schulman et al. 2017) for steps that older weights chose.

The trust region is centred on the weights that an iteration starts with, and importance ratios bridge the
gap from there to the weights that acted (Hilton et al. 2021). Without lag, this is plain PPO with GAE.
"""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import nn

from alf_async.algorithms.algorithm import Metrics, OnPolicyAlgorithm, Progress, Rollout, Task
from alf_async.algorithms.optimization import adam, decay_learning_rate
from alf_async.algorithms.ppo_networks import Critic, GaussianHead, PpoPolicy
from alf_async.algorithms.rollouts import Minibatch, VTrace, Windows, vtrace
from alf_async.config import configurable
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, map_nest
from alf_async.core.validation import NonNegativeFloat, PositiveFloat, UnitFloat, Width, Widths
from alf_async.networks import make_encoder
from alf_async.networks.encoders import EncoderCtor, build_encoder
from alf_async.networks.layers import Cell, Memory
from alf_async.transformers.moments import RewardPeaks
from alf_async.unroll.policy.masks import Legal

_MAX_LOG_RATIO = 20.0  # keeps exp() finite


class _Targets(NamedTuple):
    """These are fixed for an iteration. Each is [steps]."""

    log_prob: torch.Tensor  # under the weights that the iteration starts with
    advantage: torch.Tensor  # normalised, and weighted by the importance ratio
    value: torch.Tensor  # in the critic's units


@configurable
class PpoAlgorithm(OnPolicyAlgorithm):
    """Learns in every kind of action space.

    Args:
        recurrent: `'gru'` or `'lstm'` puts such a cell after the encoder.
        recurrent_size: The cell's width.
        td_lambda: How fast the traces of value targets and advantages decay.
        importance_ratio_clipping: PPO's epsilon.
        max_lag_ratio: The most weight that the correction for lag gives a step. It is V-trace's rho-bar.
        max_trace_ratio: V-trace's c-bar, at most `max_lag_ratio`. The paper's 1 shortens traces even at a
            small lag.
        entropy_regularization: The weight of the entropy bonus.
        value_loss_weight: The weight of the critic's loss.
        max_gradient_norm: Gradients are scaled down to this length.
        initial_action_std: The spread of a Box action at the start, in units of half its range.
    """

    policy: PpoPolicy
    obeys_action_mask = True

    trainer_defaults: ClassVar = {
        "unroll_length": 16,
        "initial_collect_steps": 1024,
        "mini_batch_size": 256,
        "mini_batch_length": 1,
        "num_updates_per_train_iter": 8,
        "max_policy_lag": 4,
    }

    def __init__(
        self,
        task: Task,
        *,
        encoder_ctor: EncoderCtor = make_encoder,
        actor_hidden_sizes: Widths = (64, 64),
        critic_hidden_sizes: Widths = (64, 64),
        recurrent: Cell | None = None,
        recurrent_size: Width = 64,
        gamma: UnitFloat = 0.99,
        td_lambda: UnitFloat = 0.95,
        learning_rate: PositiveFloat = 1e-3,
        final_learning_rate: NonNegativeFloat | None = 0.0,
        importance_ratio_clipping: PositiveFloat = 0.2,
        max_lag_ratio: PositiveFloat = 2.0,
        max_trace_ratio: PositiveFloat = 1.3,
        entropy_regularization: NonNegativeFloat = 0.0,
        value_loss_weight: PositiveFloat = 0.5,
        max_gradient_norm: PositiveFloat = 1.0,
        initial_action_std: PositiveFloat = 0.6,
        unbounded_action_range: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        encoder = build_encoder(encoder_ctor, task.observation_space)
        memory = Memory(recurrent, encoder.output_size, recurrent_size) if recurrent else None
        self.policy = PpoPolicy(
            task, encoder, memory, actor_hidden_sizes, initial_action_std, unbounded_action_range
        )
        self.critic = Critic(self.policy.feature_size, critic_hidden_sizes)
        if recurrent:
            windows = {"mini_batch_size": 32, "mini_batch_length": 16}
            self.trainer_defaults = {**self.trainer_defaults, **windows}  # type: ignore[misc]

        self._reward_peaks = RewardPeaks()
        self.gamma, self._td_lambda = gamma, td_lambda
        self._learning_rate, self._final_learning_rate = learning_rate, final_learning_rate
        self._clipping = importance_ratio_clipping
        self._max_lag_ratio, self._max_trace_ratio = max_lag_ratio, min(max_trace_ratio, max_lag_ratio)
        self._entropy_weight, self._value_weight = entropy_regularization, value_loss_weight
        self._max_gradient_norm = max_gradient_norm

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        for head in self.policy.heads:
            if isinstance(head, GaussianHead):
                head.actions.warn_if_unbounded("PpoAlgorithm")  # here, so that only the learner says it
        return {"all": adam(self.parameters(), self._learning_rate)}

    def follow_schedule(self, progress: Progress) -> None:
        optimizer = self.optimizers["all"]
        decay_learning_rate(optimizer, self._learning_rate, self._final_learning_rate, progress.fraction)

    def learn(self, rollout: Rollout, config: TrainerConfig) -> Iterator[Metrics]:
        size, length = config.mini_batch_size, config.mini_batch_length
        passes = config.num_updates_per_train_iter
        if not (size and length and passes):
            raise ConfError(
                "PpoAlgorithm.learn needs a TrainerConfig whose mini-batch settings are filled in."
            )
        if self.policy.memory is None:
            size, length = size * length, 1
        windows = Windows(rollout.continued, length)
        targets, figures = self._targets(rollout, windows.deal(size, shuffle=False))
        for _ in range(passes):
            for minibatch in windows.deal(size, shuffle=True):
                yield {**self._update(rollout, minibatch, _take(targets, minibatch)), **figures}

    @torch.no_grad()
    def _targets(self, rollout: Rollout, in_order: Iterator[Minibatch]) -> tuple[_Targets, Metrics]:
        rewards = rollout.reward.tolist()
        tamed = self._reward_peaks.tame(rewards)
        if fading := 1 - self.gamma * float(rollout.discount.mean()):  # in a step, on average
            self.critic.shrink_to(max(self._reward_peaks.believed, *map(abs, rewards)) / fading)
        parts = []
        for minibatch in in_order:
            features, states, legal = self._replay(rollout, minibatch)
            next_observation, _ = self.policy.mask(_take(rollout.next_observation, minibatch))
            next_features, _ = self.policy.advance(next_observation, states)
            samples = _take(rollout.policy_info["samples"], minibatch)
            log_prob = self.policy.log_prob(self.policy.outputs(features, legal), samples)
            parts.append((log_prob, self.critic.values(features), self.critic.values(next_features)))
        log_prob, values, next_values = map(torch.cat, zip(*parts, strict=True))

        lag_ratios, lag_kl = _ratios_and_kl(log_prob, rollout.policy_info["log_prob"])

        def traced(reward: torch.Tensor) -> VTrace:
            return vtrace(
                reward,
                self.gamma * rollout.discount,
                rollout.continued,
                values,
                next_values,
                lag_ratios,
                self._td_lambda,
                self._max_lag_ratio,
                self._max_trace_ratio,
            )

        returns, advantages = traced(rollout.reward)
        if tamed != rewards:  # it may be a first success, so only the critic, which remembers, is spared it
            returns = traced(rollout.reward.new_tensor(tamed)).targets
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        advantages *= lag_ratios.clamp(max=self._max_lag_ratio)
        explained = 1 - (returns - values).var(correction=0) / (returns.var(correction=0) + 1e-12)
        figures = {"value": values.mean(), "explained_variance": explained.clamp(min=-1), "lag_kl": lag_kl}
        return _Targets(log_prob, advantages, self.critic.adapt_to(returns)), figures

    def _update(self, rollout: Rollout, minibatch: Minibatch, targets: _Targets) -> Metrics:
        features, _, legal = self._replay(rollout, minibatch)
        outputs = self.policy.outputs(features, legal)
        log_prob = self.policy.log_prob(outputs, _take(rollout.policy_info["samples"], minibatch))
        ratios, kl = _ratios_and_kl(log_prob, targets.log_prob)
        clipped = ratios.clamp(1 - self._clipping, 1 + self._clipping)
        actor_loss = -torch.minimum(ratios * targets.advantage, clipped * targets.advantage).mean()
        critic_loss = nn.functional.mse_loss(self.critic(features), targets.value)
        loss = torch.add(actor_loss, critic_loss, alpha=self._value_weight)
        with torch.set_grad_enabled(self._entropy_weight > 0):
            entropy = self.policy.mean_entropy(outputs)

        optimizer = self.optimizers["all"]
        optimizer.zero_grad()
        torch.sub(loss, entropy, alpha=self._entropy_weight).backward()
        parameters = optimizer.param_groups[0]["params"]
        nn.utils.clip_grad_norm_(parameters, self._max_gradient_norm)
        optimizer.step()
        return {
            "actor_loss": actor_loss.detach(),
            "critic_loss": critic_loss.detach(),
            "entropy": entropy.detach(),
            "kl": kl,
            "clipped_share": (ratios != clipped).float().mean(),
        }

    def _replay(self, rollout: Rollout, minibatch: Minibatch) -> tuple[torch.Tensor, Nest, Legal]:
        """Returns what `policy.advance` gives for each step, and its legal choices.

        Each window starts from the state that was recorded.
        """
        observation, legal = self.policy.mask(_take(rollout.observation, minibatch))
        encoded = self.policy.encoder(observation)
        if self.policy.memory is None:
            return encoded, (), legal
        inputs = encoded.index_select(0, minibatch.grid.flatten()).unflatten(0, minibatch.grid.shape)
        first_states = _take(rollout.policy_state, minibatch).index_select(0, minibatch.grid[0])
        states = self.policy.memory.unroll(inputs, first_states)
        states = states.flatten(0, 1).index_select(0, minibatch.cells)
        return self.policy.features(encoded, states), states, legal


def _take(nest: Nest, minibatch: Minibatch) -> Nest:
    return map_nest(lambda leaf: leaf.index_select(0, minibatch.steps), nest)


def _ratios_and_kl(new: torch.Tensor, old: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes two log-probabilities of the same actions. The divergence is an estimate, for the summaries."""
    log_ratios = (new - old).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    ratios = log_ratios.exp()
    return ratios, (ratios.detach() - 1 - log_ratios.detach()).mean()
