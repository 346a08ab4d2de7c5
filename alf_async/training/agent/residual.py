"""Residual learning as the trainer sees it: the algorithm acts in a space of corrections from -1 to 1."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from alf_async.core.layout import Rows, with_base_action
from alf_async.core.nest import Nest
from alf_async.core.safeguards import RECORDED_SHARE
from alf_async.core.spaces import Space
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.transformers.chain import TransformerChain
from alf_async.transformers.frozen import OWN_INFO
from alf_async.unroll.policy.policy import Policy, PolicyWrapper, checked_step
from alf_async.unroll.policy.residual import largest_correction
from alf_async.unroll.policy.upgrading import Upgradable

_logger = logging.getLogger("alf_async")


class Residual(Upgradable):
    """Holds how much of the correction is let through, and the base's returns.

    Stages sets the `share` that has been phased in. The floor sets the `ceiling` on it, and the base's turns.
    """

    largest: torch.Tensor  # the correction that 1 stands for, in the action's units
    largest_before: torch.Tensor  # the same, when `share` was reached
    share: torch.Tensor
    ceiling: torch.Tensor
    is_bases_turn: torch.Tensor
    turns_are_episodes: torch.Tensor  # if so, an episode stays with whoever began it
    changed_at: torch.Tensor  # the env steps at which the plant last seemed to change, or 0
    opened_at: torch.Tensor  # [2]: the env steps and updates then; -1 while the base acts alone
    base_episodes: torch.Tensor  # [2]: all of them, and those without a takeover
    base_returns: torch.Tensor  # the sum over the latter

    def __init__(self, action_space: Space, scale: Any) -> None:
        super().__init__()
        # A scale of 0 plays the base alone, with the networks that any other scale has.
        largest = largest_correction(action_space, scale if np.any(scale) else 1.0)
        reach = np.array(largest > 0, np.float32)
        self.action_space = spaces.Box(-reach, reach, largest.shape)
        self.register_buffer("largest", torch.tensor(largest), persistent=False)
        self.register_buffer("largest_before", torch.tensor(largest))
        self.register_buffer("share", torch.tensor(0.0))
        for name, value in _floor_at_first().items():
            self.register_buffer(name, value)
        self.register_buffer("opened_at", torch.tensor([-1, -1]))
        self.register_buffer("base_episodes", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("base_returns", torch.zeros((), dtype=torch.float64))
        self.is_checked = False  # The floor says whether a suspicion is open.
        self._helped: set[int] = set()  # the sources whose episode has had a takeover

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        for name, value in _floor_at_first().items() if f"{prefix}share" in stored else ():
            stored.setdefault(prefix + name, value)

    @property
    def share_in_force(self) -> torch.Tensor:
        return self.share.minimum(self.ceiling)

    @property
    def base_return(self) -> float | None:
        count = int(self.base_episodes[1])
        return float(self.base_returns) / count if count else None

    @base_return.setter
    def base_return(self, mean: float) -> None:
        self.base_returns.fill_(mean * int(self.base_episodes[1:].clamp_(min=1)))

    @property
    def is_open(self) -> bool:
        return bool(self.opened_at[0] >= 0)

    @property
    def has_begun(self) -> bool:
        return bool(self.share > 0 or self.base_episodes[0] > 0 or self.is_open)

    def correction(self, executed: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
        """It lies beyond 1 where a person or a filter went further. The critics must know what was done."""
        return torch.where(self.largest > 0, (executed - base) / self.largest, 0).float()

    def after_loading(self) -> None:
        """It ends the base's turn. Under a larger residual_scale, corrections stay, and then grow."""
        self.is_bases_turn.fill_(False)
        ratio = float((self.largest_before / self.largest)[self.largest > 0].min())
        if ratio < 1 - 1e-6 and self.share > 0:
            _logger.info(
                "The residual_scale is larger than before. Corrections grow to it only as they are learned."
            )
            self.share *= ratio
            self.ceiling *= ratio if self.ceiling < 1 else 1
            self.phase_in_again()
        self.largest_before.copy_(self.largest)

    def phase_in_again(self, from_ceiling: bool = False) -> None:
        """The share then grows from where it is, or from the ceiling, which is lifted."""
        self.opened_at.fill_(-1)
        if from_ceiling:
            self.share.copy_(self.share_in_force)
            self.ceiling.fill_(1)

    def start_over(self) -> None:
        _logger.warning(
            "The base_policy is not known to be the one that the correction was learned for. It plays alone "
            "first, and the correction is then phased in anew."
        )
        self.phase_in_again(from_ceiling=True)
        for count in (self.share, self.base_episodes, self.base_returns):
            count.zero_()

    def note_rows(self, rows: Rows) -> None:
        if self.share > 0:
            return
        notable = rows[(rows["step_type"] != StepType.MID) | rows["intervened"]]
        for row in notable:
            source = int(row["source"])
            if row["intervened"]:
                self._helped.add(source)
            elif row["step_type"] == StepType.FIRST:
                self._helped.discard(source)
            if row["step_type"] == StepType.LAST:
                self.base_episodes[0] += 1
                if source not in self._helped:
                    self.base_episodes[1] += 1
                    self.base_returns += float(row["episode_return"])


def _floor_at_first() -> dict[str, torch.Tensor]:
    values = {"ceiling": 1.0, "is_bases_turn": False, "turns_are_episodes": False, "changed_at": 0}
    return {name: torch.tensor(value) for name, value in values.items()}


class PhasedPolicy(PolicyWrapper):
    """Its own state is whether it is the base's turn in each env. A greedy policy gives the base none."""

    def __init__(self, inner: Policy, residual: Residual) -> None:
        super().__init__(inner)
        self.residual = residual

    def initial_state(self, batch_size: int) -> Nest:
        return self.inner.initial_state(batch_size), self.residual.share.new_zeros(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state[0])

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        residual, step, turn = self.residual, checked_step(self.inner, method, time_step, state[0]), state[1]
        if method == "rollout_step":
            stays = residual.turns_are_episodes & (time_step.step_type != StepType.FIRST)
            turn = torch.where(stays, turn, residual.is_bases_turn.float())
        share = residual.share_in_force * (1 - turn)
        output = step.output * share.reshape(-1, *[1] * (step.output.ndim - 1))
        return AlgStep(output, (step.state, turn), {RECORDED_SHARE: share, OWN_INFO: step.info})


class ChainBesideBase(TransformerChain):
    """The transformers get the env's observation alone. The base's action is scaled into [-1, 1]."""

    middle: torch.Tensor
    radius: torch.Tensor

    def __init__(self, observation_space: Space, ctors: Sequence[Callable[..., Any]], box: Any) -> None:
        super().__init__(observation_space, ctors, box)
        self.observation_space = with_base_action(self.observation_space, spaces.Box(-1, 1, box.shape))
        self.window_space = spaces.Tuple([with_base_action(observation_space, box), self.window_space[1]])
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (box.low, box.high))
        self.register_buffer("middle", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).float().clamp(min=1e-30), persistent=False)

    def transform_observation(self, observation: Nest) -> Nest:
        own, base = self._apart(observation)
        scaled = (base.float() - self.middle) / self.radius
        return {"observation": super().transform_observation(own), "base_action": scaled}

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        super().update_statistics(self._apart(observation)[0], reward)

    def _apart(self, window: Nest) -> tuple[Nest, torch.Tensor]:
        if not self.history:
            return window["observation"], window["base_action"]
        seen, actions = window
        return (seen["observation"], actions), seen["base_action"][:, -1]
