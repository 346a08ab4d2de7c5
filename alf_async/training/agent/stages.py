"""The stages that one policy goes through before it plainly learns, and when each of them ends."""

import copy
import enum
from typing import Any, TypeAlias

import numpy as np
import torch

from alf_async.algorithms.algorithm import Algorithm, Progress
from alf_async.config.trainer_config import TrainerConfig
from alf_async.training.agent.residual import Residual

Weights: TypeAlias = dict[str, Any]  # the state_dict of an algorithm's policy

_COUNTERS = ("iteration", "env_steps")  # These entries of a policy are the run's, and never go back.
_CRITIC_UPDATES = 1000  # Another run's actor rests this long, since its critics have yet to learn this plant.
# Episodes may be endless, so the base acts alone for no more than the shorter of these.
_ALONE_STEPS, _ALONE_FRACTION = 20_000, 1 / 5
_PHASE_IN_STEPS, _PHASE_IN_FRACTION = 4000, 1 / 3  # The default is the shorter of these.
_KEPT_STEPS = 400  # The floor's check took at least about these, and a learner needs some to begin with.


class Stage(enum.Enum):
    """Stages may overlap, and most runs skip most of them. A policy that is in none is plainly learning."""

    PRETRAINING = enum.auto()  # The policy imitates the prior data, and the plant has yet to move.
    WARM_UP = enum.auto()  # Steps are collected for the first update, at random unless there is a head start.
    BASE_ALONE = enum.auto()  # The base policy acts without a correction.
    CRITICS_ALONE = enum.auto()  # The actor is another run's or is held, and only the critics learn.
    IMITATING = enum.auto()  # After pretraining, a falling share of the updates still imitates.
    PHASING_IN = enum.auto()  # The correction grows to its full size.
    HELD_DOWN = enum.auto()  # The floor has shrunk the correction, or is checking it.


class Stages:
    """Decides which stages one policy is in. Whatever depends on a stage asks here.

    A checkpoint has the count of pretraining's updates with the learner, and the rest in the residual.
    """

    def __init__(self, config: TrainerConfig, algorithm: Algorithm, residual: Residual | None) -> None:
        self._algorithm, self._residual = algorithm, residual
        self._pretrain_updates, self._imitation_steps = config.pretrain_updates, config.imitation_steps
        self._episodes_alone, self._phase_in_steps = config.base_episodes, config.residual_phase_in_steps
        self._tries_corrections = bool(np.any(config.unroll.residual_scale))
        self._alone_since: int | None = None  # in env steps, within this launch
        self.progress = Progress(env_steps=0, updates=0, fraction=0.0)  # with this policy's own updates
        self.pretrained = 0  # updates
        self.held_out: dict[
            str, float
        ] = {}  # The learner puts the errors here, by their names in summary.json.
        self.shown_steps = 0  # The learner sets it to the number of steps that there are to imitate.
        self.imitation_left = 1.0  # It is the default share, which never rises, as when a run is made longer.
        self._held: Weights | None = None
        self._share = 1.0
        self._untrained = copy.deepcopy(algorithm.state_dict()) if residual else {}

    @property
    def current(self) -> set[Stage]:
        residual = self._residual
        is_in = {
            Stage.PRETRAINING: self.is_pretraining,
            Stage.WARM_UP: not self.progress.updates,
            Stage.BASE_ALONE: residual and not residual.is_open,
            Stage.CRITICS_ALONE: self.actor_rests,
            Stage.IMITATING: self.imitation_share,
            Stage.PHASING_IN: residual and residual.is_open and residual.share < 1,
            Stage.HELD_DOWN: residual and residual.ceiling < 1,
        }
        return {stage for stage in Stage if is_in[stage]}

    @property
    def is_pretraining(self) -> bool:
        """It is so again after a resume from a checkpoint that has lost it, though the plant has moved."""
        return self.pretrained < self._pretrain_updates and not self.progress.updates

    @property
    def actor_rests(self) -> bool:
        is_from_another_run = self._algorithm.has_head_start and not self.pretrained
        return bool(self._held) or (is_from_another_run and self.progress.updates < _CRITIC_UPDATES)

    @property
    def imitation_share(self) -> float:
        """This share of the updates imitates, since critics that know only the shown actions mislead."""
        if self._held or not (self.pretrained and self.shown_steps):
            return 0.0
        if self._imitation_steps:
            return max(1 - self.progress.env_steps / self._imitation_steps, 0)
        return self.imitation_left

    @property
    def fresh_steps(self) -> int | None:
        """These have come since the floor last saw signs that the plant had changed."""
        began = int(self._residual.changed_at) if self._residual else 0
        return self.progress.env_steps - began if began else None

    @property
    def acts_by_learning(self) -> bool:
        """It is false during a random warm-up, and while a base acts alone."""
        is_let_through = not self._residual or bool(self._residual.share > 0)
        return is_let_through and self._algorithm.is_trained(self.progress)

    def hold(self, weights: Weights) -> None:
        """Gives the policy these earlier weights, and keeps it so until `release`."""
        self._held = weights
        self._load(weights)
        self._algorithm.go_on_from_policy(self.progress)

    def release(self) -> None:
        if self._held:
            self.hold(self._held)  # Its schedules go on from here, and not from where the hold began.
        self._held = None

    def go_on_from_loaded_weights(self) -> None:
        """The whole member has been given earlier weights, which end any hold."""
        self._held = None
        self._algorithm.go_on_from_policy(self.progress)
        if residual := self._residual:
            residual.after_loading()
            residual.phase_in_again()

    def learn_anew(self) -> None:
        """A correction for a plant that has changed begins as a new one does, and by new steps alone.

        A network that is kept, or even an eighth of older steps in each batch, holds it to the old plant.
        """
        assert self._residual
        self._held = None
        self._algorithm.load_state_dict(self._untrained | self._counters("policy."))
        self._residual.changed_at.fill_(self.progress.env_steps - _KEPT_STEPS).clamp_(min=0)
        self._residual.share.zero_()
        self._residual.phase_in_again()

    def _load(self, weights: Weights) -> None:
        self._algorithm.policy.load_state_dict(weights | self._counters())

    def _counters(self, prefix: str = "") -> Weights:
        return {prefix + name: getattr(self._algorithm.policy, name) for name in _COUNTERS}

    def advance(self, progress: Progress) -> None:
        self.progress = progress
        # A task that takes long to show also takes the critics long to learn. But a policy outdoes the
        # demonstrations only once it has stopped imitating, so half of a run is left for that.
        length = min(max(5 * self.shown_steps, 5000), 100_000, max(progress.run_steps / 2, 2000))
        self.imitation_left = min(self.imitation_left, max(1 - progress.env_steps / length, 0))
        if self._held:
            # The critics' updates move whatever they share with the policy, such as an encoder.
            self._load(self._held)
        else:
            # After a check, the correction must go on as the one that was suspected.
            if self._residual and not self._residual.is_checked:
                self._share = float(self._residual.share_in_force)
            self._algorithm.follow_schedule(progress._replace(share=self._share))
        if self._residual:
            self._phase_in(self._residual, progress)

    def _phase_in(self, residual: Residual, progress: Progress) -> None:
        steps, run_steps = progress.env_steps, progress.run_steps
        if not self._tries_corrections:  # What is learned meanwhile must be phased in like a new correction.
            residual.share.zero_()
            residual.phase_in_again()
            return
        if not residual.is_open:
            self._alone_since = steps if self._alone_since is None else self._alone_since
            has_been_alone_enough = (
                residual.share > 0
                or residual.base_episodes[0] >= self._episodes_alone
                or steps - self._alone_since >= min(_ALONE_STEPS, _ALONE_FRACTION * run_steps)
            )
            if not (has_been_alone_enough and self._algorithm.is_trained(progress)):
                return
            residual.opened_at.copy_(torch.tensor(progress[:2]))
        length = self._phase_in_steps or max(min(_PHASE_IN_STEPS, _PHASE_IN_FRACTION * run_steps), 1)
        # A learner that lags behind a fast plant is given no more than it has had updates for.
        done = min(now - then for now, then in zip(progress[:2], residual.opened_at.tolist(), strict=True))
        # The share never falls, as it would when a run is made longer.
        residual.share.clamp_(min=min(done / length, 1.0))

    def figures(self) -> dict[str, Any]:
        """Returns what summary.json and the display show of the stages."""
        figures: dict[str, Any] = {}
        if residual := self._residual:
            figures |= {"base_return": residual.base_return, "residual_share": float(residual.share_in_force)}
        if self._pretrain_updates:
            figures |= {
                "pretrained": self.pretrained,
                "pretrain_updates": self._pretrain_updates,
                **self.held_out,
            }
        return figures
