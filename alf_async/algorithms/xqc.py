"""XQC (Palenicek et al. 2025): soft actor-critic with normalised, categorical critics, sized for one core."""

import copy
import math
from typing import Annotated, Any

import torch
from torch import nn

from alf_async.algorithms.actions import MixedActions
from alf_async.algorithms.algorithm import (
    Batch,
    Metrics,
    NewSteps,
    OffPolicyAlgorithm,
    Progress,
    Task,
    Update,
)
from alf_async.algorithms.curiosity import Curiosity
from alf_async.algorithms.noise import UNPACED_INTERVAL, NoiseColor
from alf_async.algorithms.opening import Opening
from alf_async.algorithms.optimization import (
    Target,
    Tau,
    UpdateCounter,
    adam,
    decay_learning_rate,
    descend,
    follow,
    frozen,
)
from alf_async.algorithms.sac_policy import IMITATION_LOG_TEMPERATURE, Proposal, critic_inputs
from alf_async.algorithms.scales import Discount, RewardScale, StandardizedEncoder
from alf_async.algorithms.xqc_choices import Choices
from alf_async.algorithms.xqc_policy import XqcPolicy
from alf_async.config import configurable
from alf_async.core.nest import Nest
from alf_async.core.validation import (
    Limit,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Range,
    UnitFloat,
    Widths,
)
from alf_async.networks import make_encoder
from alf_async.networks.encoders import EncoderCtor
from alf_async.networks.normalized import BatchNormCritics
from alf_async.unroll.policy.masks import Legal
from alf_async.unroll.policy.upgrading import Upgradable

_LARGEST_VALUE = 5.0  # in units of the reward's scale
_MOST_DENSE_BINS = 256  # beyond these, comparing each value with each bin costs even a GPU too much
_ENDLESS_DECAY_STEPS = 100_000  # the learning rate of a run without an end falls over these
_CAUTIOUS_STEPS = 6000  # Pessimism fades over the second half of these, unless there is a reason for it.
_FEW_INPUTS = 48  # With more, an actor finds the critics' errors sooner than the plant corrects them.
_EARLY_AVERAGE = 16  # Each update gets at least this many times an equal share of the average.
_NOISE_COST = 0.1  # of value, where the largest return is worth 4. A correction's noise may cost no more.
_SMOOTH_INTERVAL = 0.02  # seconds; at a lower rate, one action rightly differs more from the next

# What follows the plant's rate is fixed in seconds, within limits in steps.
_HORIZON_SECONDS, _GAMMAS = 2.0, (0.99, 0.995)
_RETURN_SECONDS, _RETURN_STEPS = 0.04, (1, 5)
_WARM_UP_SECONDS, _WARM_UP_STEPS = 10.0, (400, 1000)


def _defaults_for(interval: float) -> dict[str, Any]:
    """Returns TrainerConfig's settings for a plant with this many seconds between steps."""
    return {
        "initial_collect_steps": round(_within(_WARM_UP_SECONDS / interval, *_WARM_UP_STEPS)),
        "mini_batch_size": 128,
        "mini_batch_length": 1 + round(_within(_RETURN_SECONDS / interval, *_RETURN_STEPS)),
        "num_updates_per_train_iter": 2,
        "image_shift": 0.05,  # DrQ's 4 pixels of 84
        "max_updates_per_env_step": 4.0,  # a slow plant's few steps are not learned by heart
        "keep_progress": True,
        "focus_share": 0.5,
    }


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


@configurable
class XqcAlgorithm(OffPolicyAlgorithm, Upgradable):
    """Learns any actions. docs/reference/algorithms.md says where the defaults depart from the paper.

    Args:
        num_bins: The number of values to which a critic gives probabilities.
        choice_entropy_share: The entropy that discrete actions keep, as a share of a random policy's. It
            falls to this from 1 while the range opens. Raise it to explore more.
        initial_reach: The share of each Box's range that is open at the start.
        smoothness: How much return is given up for actions that change little and seldom reverse. With 0,
            none is.
        curiosity: How strongly the policy seeks unusual readings while no reward comes. With 0, it does not.
        actor_average_tau: At each of the actor's updates, the weights that act move this share of the way to
            those that learn. With 1, they are the same.
    """

    policy: XqcPolicy
    bins: torch.Tensor  # [num_bins]: the values to which the critics give probabilities
    pessimism: torch.Tensor  # 1 takes the lower of the critics, and 0 their mean
    asked_share: torch.Tensor  # of a correction, about which the critics are asked
    has_terminated: torch.Tensor
    obeys_action_mask = True
    compiled_methods = ("_update_critics", "_update_actor")
    trainer_defaults = _defaults_for(UNPACED_INTERVAL)  # until the rate is known

    def __init__(
        self,
        task: Task,
        *,
        encoder_ctor: EncoderCtor = make_encoder,
        actor_hidden_sizes: Widths = (128, 128),
        critic_hidden_sizes: Widths = (128, 128),
        num_bins: Annotated[int, Range(at_least=2), Limit(16_384)] = 64,
        gamma: UnitFloat | None = None,
        learning_rate: PositiveFloat = 2e-3,
        final_learning_rate: NonNegativeFloat | None = 2e-4,
        target_update_tau: Tau = 0.02,
        actor_update_period: PositiveInt = 2,
        initial_temperature: PositiveFloat = 0.01,
        target_entropy: float | None = None,
        choice_entropy_share: UnitFloat = 0.1,
        noise_color: NoiseColor = "pink",
        initial_reach: Annotated[float, Range(above=0, at_most=1)] = 0.3,
        unbounded_action_range: PositiveFloat = 1.0,
        smoothness: NonNegativeFloat = 1.0,
        curiosity: UnitFloat = 1.0,
        actor_average_tau: Tau = 0.005,
    ) -> None:
        super().__init__()
        interval = task.step_interval or UNPACED_INTERVAL
        self.trainer_defaults = _defaults_for(interval)  # type: ignore[misc]
        for_the_rate = _within(1 - interval / _HORIZON_SECONDS, *_GAMMAS)
        self._discount = Discount(_GAMMAS[0], for_the_rate) if gamma is None else Discount(gamma, gamma)

        actions = MixedActions(task.action_space, unbounded_action_range, "XqcAlgorithm")
        encoder = StandardizedEncoder(task.observation_space, encoder_ctor)
        self.policy = XqcPolicy(task, encoder, actor_hidden_sizes, actions, noise_color, initial_reach)
        self.actor = copy.deepcopy(self.policy.actor)  # This one learns, and the policy's is its average.
        self.policy.actor.requires_grad_(False)
        outputs = (1 + actions.num_choices) * num_bins
        self.critics = BatchNormCritics(2, self.policy.critic_input_size, critic_hidden_sizes, outputs)
        self.choices = Choices(actions.choices, num_bins, choice_entropy_share) if actions.choices else None
        self.target_critics = Target(self.critics)
        self.reward_scale = RewardScale(self.gamma)
        self.curiosity = Curiosity(curiosity, interval, task.num_unrollers * task.envs_per_unroller)
        self.opening = Opening(initial_reach)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial_temperature)))
        self.updates = UpdateCounter()
        bins = torch.linspace(-_LARGEST_VALUE, _LARGEST_VALUE, num_bins)
        self.register_buffer("bins", bins, persistent=False)
        self.register_buffer("asked_share", torch.tensor(1.0), persistent=False)
        self.register_buffer("pessimism", torch.tensor(1.0), persistent=False)
        self.register_buffer("has_terminated", torch.tensor(False))

        self._learning_rate, self._final_learning_rate = learning_rate, final_learning_rate
        self._tau, self._average_tau = target_update_tau, actor_average_tau
        self.smoothness = smoothness
        self._change_cost = smoothness * min(_SMOOTH_INTERVAL / interval, 1) ** 2 if actions.size else 0
        self._actor_update_period = actor_update_period
        self._target_entropy = -actions.size if target_entropy is None else target_entropy
        self._bounds_noise = target_entropy is None

    @property
    def gamma(self) -> float:
        return self._discount.now

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._discount = Discount(value, value)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        self.policy.actions.warn_if_unbounded("XqcAlgorithm")  # here, so that only the learner says it
        return {
            "critic": adam(
                [*self.critics.parameters(), *self.policy.encoder.parameters()], self._learning_rate
            ),
            "actor": adam([*self.actor.parameters(), self.log_temperature], self._learning_rate),
        }

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        """An algorithm that was stored with one actor goes on from that, and stays pessimistic."""
        acting = f"{prefix}policy.actor."
        for key in [key for key in stored if key.startswith(acting)]:
            stored.setdefault(f"{prefix}actor.{key.removeprefix(acting)}", stored[key])
        stored.setdefault(f"{prefix}has_terminated", torch.tensor(True))
        if f"{prefix}warm_up_steps" in stored:
            stored[f"{prefix}opening.began_at"] = stored.pop(f"{prefix}warm_up_steps")
            stored[f"{prefix}opening.setbacks"] = torch.tensor(0)

    def start_around(self, calm_action: Nest) -> None:
        if (unit := self.policy.actions.from_env(calm_action).unit) is not None:
            self.policy.calm.copy_(unit[0].clamp(-1, 1))

    def follow_schedule(self, progress: Progress) -> None:
        self.policy.trained.fill_(self.is_trained(progress))
        if progress.updates:
            self._open_range(progress)
        self._discount.follow(math.inf if self._knows_its_way else progress.env_steps)
        if self._knows_its_way:
            self.curiosity.weight.zero_()  # Another run, or the prior data, may have raised it.
        elif self.policy.critic_input_size <= _FEW_INPUTS:
            caution = _within(2 - 2 * progress.env_steps / _CAUTIOUS_STEPS, 0, 1)
            has_fallen = self.has_terminated | (self.opening.setbacks > 0)
            self.pessimism.copy_(has_fallen.float().clamp(min=caution))
        if self.corrects_a_base:
            self._follow_share(progress.share)
        fraction = progress.fraction or progress.env_steps / _ENDLESS_DECAY_STEPS
        for optimizer in self.optimizers.values():
            decay_learning_rate(optimizer, self._learning_rate, self._final_learning_rate, fraction)

    def _follow_share(self, share: float) -> None:
        """The actor learns for twice the share of its correction that reaches the plant.

        Beyond that the critics only guess. An actor that follows a wrong guess is cut down, and then never
        makes the steps that would refute it.
        """
        self.asked_share.fill_(_within(2 * share, 1 / 16, 1))
        if self._bounds_noise:  # At each step, each entry's noise costs half the temperature.
            most = 2 * _NOISE_COST * (1 - min(self.gamma, _GAMMAS[1])) / self.policy.actions.size
            self.log_temperature.detach().clamp_(max=math.log(most / max(share, 0.25) ** 2))

    @property
    def _knows_its_way(self) -> bool:
        """A policy that starts from something that works takes no risks to find something else."""
        return self.has_head_start or self.corrects_a_base

    def go_on_from_policy(self, progress: Progress) -> None:
        self.actor.load_state_dict(self.policy.actor.state_dict())
        self.opening.go_on_from(float(self.policy.reach), progress)

    def after_upset(self, progress: Progress, steps_ago: int) -> None:
        if progress.updates and not self._knows_its_way:
            self.opening.set_back(self.policy.reach, progress, steps_ago)

    def _open_range(self, progress: Progress) -> None:
        opened = self.opening.advance(self.policy.reach, progress)
        if self.choices:
            self.choices.settled.clamp_(min=opened)

    def observe_new_steps(self, steps: NewSteps) -> None:
        self.policy.encoder.observe(self.policy.mask(steps.observation)[0])
        self.reward_scale.observe(steps.reward, steps.discount, steps.source)
        self.has_terminated |= (steps.discount == 0).any()
        if not self._knows_its_way:
            self.curiosity.observe(steps)

    def update(self, batch: Batch) -> Update:
        update, *seen = self._update_critics(batch)
        if self.updates.advance(self._actor_update_period):
            update = update._replace(metrics={**update.metrics, **self._update_actor(*seen)})
            self._average()
        return update

    def _average(self) -> None:
        """At first the average is a shorter one, or the untrained weights would linger in it."""
        count = self.updates.count
        early = 0 if count and self.has_head_start else _EARLY_AVERAGE / (_EARLY_AVERAGE + count)
        follow(self.policy.actor, self.actor, max(self._average_tau, early))

    def imitation_loss(self, batch: Batch) -> torch.Tensor:
        self.policy.reach.fill_(1)  # the demonstrations may use all of the range
        self.log_temperature.detach().fill_(IMITATION_LOG_TEMPERATURE)
        if self.choices:
            self.choices.hold_still()
        self._average()
        return self.policy.imitation_loss(batch.observation, batch.action, self.actor)

    def update_critics(self, batch: Batch) -> Update:
        self.actor.rescale_weights()
        return self._update_critics(batch)[0]

    def _update_critics(self, batch: Batch) -> tuple[Update, torch.Tensor, Legal, torch.Tensor]:
        features, legal = self.policy.read(batch.observation)
        action = self.policy.actions.from_env(batch.action)
        pairs = critic_inputs(features, action.unit)
        with torch.no_grad():
            next_features, next_legal = self.policy.read(batch.next_observation)
            proposal = self.policy.propose(next_features, next_legal, self.actor)
            next_pairs = self._asked(next_features, proposal)
            # Both batches pass through both networks, so that all normalise by the same mixture.
            next_logits = self._logits(self.target_critics(next_pairs, pairs), self._choose(proposal))
            both = next_logits.softmax(2)
            next_probabilities = self._mixed(both, (both * self.bins).sum(2, keepdim=True))
            bonus = self.log_temperature.exp() * proposal.box_entropy
            reward = self.reward_scale(batch.reward) + self.curiosity(next_features, batch.discount)
            values = reward[:, None] + batch.discount[:, None] * (self.bins + bonus[:, None])
            target = project(values, next_probabilities)

        log_probabilities = self._logits(self.critics(pairs, next_pairs), action.indices).log_softmax(2)
        loss = -((target * log_probabilities).sum(2) * batch.weight).mean()
        descend(loss, self.optimizers["critic"])
        self.critics.rescale_weights()
        self.target_critics.follow(self.critics, self._tau)

        values = (log_probabilities.detach().exp() * self.bins).sum(2)
        errors = (values - (target * self.bins).sum(1)).abs().mean(0)
        update = Update({"critic_loss": loss.detach(), "value": values.mean()}, errors)
        return update, features.detach(), legal, next_features

    def _update_actor(self, features: torch.Tensor, legal: Legal, next_features: torch.Tensor) -> Metrics:
        proposal = self.policy.propose(features, legal, self.actor)
        with frozen(self.critics):
            outputs, indices = self.critics(self._asked(features, proposal)), self._choose(proposal)
        temperature, entropy = self.log_temperature.detach().exp(), proposal.box_entropy.mean()
        actor_loss = -(self._value(self._logits(outputs, indices)).mean() + temperature * entropy)
        loss = actor_loss + self.log_temperature * (entropy.detach() - self._target_entropy)
        if self._change_cost:  # In units of the temperature it costs as much as noise does, in any task.
            change = self.actor(next_features)[:, : self.policy.actions.size].tanh() - proposal.mean.tanh()
            loss = loss + self._change_cost * temperature * change.square().sum(1).mean()
        if self.choices:
            values = self._value(self.choices.alternatives(outputs.detach(), indices))
            loss = loss + self.choices.loss(values, proposal, legal)
        descend(loss, self.optimizers["actor"])
        self.actor.rescale_weights()
        metrics = {"actor_loss": actor_loss.detach(), "entropy": entropy.detach(), "temperature": temperature}
        return metrics | ({"choice_entropy": proposal.choice_entropy.detach().mean()} if self.choices else {})

    def _asked(self, features: torch.Tensor, proposal: Proposal) -> torch.Tensor:
        unit: Any = proposal.unit
        return critic_inputs(features, unit * self.asked_share if self.corrects_a_base else unit)

    def _logits(self, outputs: torch.Tensor, indices: Any) -> torch.Tensor:
        """Returns [critics, batch, bins]."""
        return self.choices.logits(outputs, indices) if self.choices else outputs

    def _choose(self, proposal: Proposal) -> Any:
        return self.choices.actions.sample(proposal.log_probabilities.detach()) if self.choices else None

    def _value(self, logits: torch.Tensor) -> torch.Tensor:
        means = (logits.softmax(-1) * self.bins).sum(-1)
        return self._mixed(means, means)

    def _mixed(self, both: torch.Tensor, means: torch.Tensor) -> torch.Tensor:
        """Weighs the two critics' results, with more for the one whose mean is lower."""
        share = 0.5 + self.pessimism * ((means[0] <= means[1]).float() - 0.5)
        return share * both[0] + (1 - share) * both[1]


def project(values: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Shares the probability of each value between the two nearest bins. All are [batch, bins]."""
    last = values.shape[1] - 1
    position = ((values / _LARGEST_VALUE + 1) * (last / 2)).clamp(0, last)
    if not values.is_cpu and last < _MOST_DENSE_BINS:  # A GPU's scatter_add sums in no fixed order.
        distances = (position[:, :, None] - torch.arange(last + 1, device=values.device)).abs()
        return (probabilities[:, :, None] * (1 - distances).clamp(min=0)).sum(1)
    below = position.long().clamp(0, last - 1)  # also that of a NaN, which then shows in the weights
    above_share = (position - below) * probabilities
    projected = torch.zeros_like(probabilities).scatter_add_(1, below, probabilities - above_share)
    return projected.scatter_add_(1, below + 1, above_share)
