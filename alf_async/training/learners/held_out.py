"""Keeps some demonstrations from pretraining, and tells by them whether the policy has learned the task."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import NO_BOUND, Array, Space, bounds, space_nest
from alf_async.core.steps import StepType, TimeStep
from alf_async.training.learners.replay import Indices, ReplayBuffer
from alf_async.unroll.policy.call import to_numpy
from alf_async.unroll.policy.policy import Policy, checked_step

_SHARE, _FEWEST_EPISODES, _MOST_STEPS = 0.1, 5, 2048
_FEWEST_STEPS = 20
_LIVELY = 0.5  # times the mean departure from the usual action
_GOOD, _USELESS = 0.5, 0.9  # times the trivial predictor's error
_EXACT = 0.02  # An error this small is good even where the shown action never varies.


class HeldOutScore(NamedTuple):
    """Both errors are mean sizes, in halves of the action's range. A wrong choice counts as 1."""

    error: float
    trivial_error: float
    trivial_rule: str
    steps: int

    def tell(self, subject: str) -> None:
        figures = (
            f"On {self.steps:,} steps that it was not shown, {subject} errs by {self.error:.3g} of half the "
            f"action's range, and {self.trivial_rule} errs by {self.trivial_error:.3g}."
        )
        if self.steps < _FEWEST_STEPS:
            logging.getLogger("alf_async").warning(
                "%s Those are too few to tell whether it is fit to drive.", figures
            )
            return
        if self.error < (_GOOD * self.trivial_error or _EXACT):
            verdict = "It is fit to try. This tests single steps, so watch its first episodes."
            logging.getLogger("alf_async").info("%s %s", figures, verdict)
            return
        verdict = "may not be" if self.error < _USELESS * self.trivial_error else "is NOT"
        logging.getLogger("alf_async").warning(
            "%s It %s fit to drive. Show it more episodes that agree with each other, raise "
            "pretrain_updates, or check that the observation holds all that the actions depended on.",
            *(figures, verdict),
        )


def hold_out(buffer: ReplayBuffer, shown: Indices) -> tuple[Indices, Indices]:
    """Returns the steps to imitate and those to judge by, which are the same for the same data.

    Whole episodes are held out, since neighbouring steps are nearly alike. Of a few, the last steps are.
    """
    ends = buffer.last_rows()
    episodes, episode_of = np.unique(ends[shown], return_inverse=True)
    random, count = np.random.default_rng(0), max(round(_SHARE * len(episodes)), 1)
    if len(episodes) >= _FEWEST_EPISODES:
        lively = _lively(buffer.group("prev_action", buffer.successor(shown)), episode_of)
        held = random.choice(len(episodes), count, False)
        if not lively[held].any() and lively.sum() > 1:
            held[0] = random.choice(np.flatnonzero(lively))
        is_held = np.isin(episode_of, held)
    else:
        is_held = np.arange(len(shown)) >= len(shown) - int(_SHARE * len(shown))
    return shown[~is_held], random.permutation(shown[is_held])[:_MOST_STEPS]


def _lively(actions: Nest, episode_of: Indices) -> Array:
    """Marks the episodes that can test a policy. In the others, the usual action is nearly always right."""
    flat = np.hstack([np.reshape(leaf, (len(episode_of), -1)) for leaf in leaves(actions)]).astype(np.float32)
    departures = np.abs(flat - np.median(flat, axis=0))
    relative = (departures / np.maximum(departures.mean(0), 1e-30)).mean(1)
    return np.bincount(episode_of, relative) / np.bincount(episode_of) >= _LIVELY * relative.mean()


@torch.no_grad()
def greedy_actions(policy: Policy, batches: Iterable[tuple[Nest, Nest]]) -> list[Nest]:
    """Each batch is the observations, and the actions before them. A policy's state is that of a start."""
    was_training, actions = policy.training, []
    policy.eval()
    for observation, before in batches:
        ones = torch.ones(count := len(leaves(before)[0]), device=policy.iteration.device)
        step_type, env_id = (ones * StepType.MID).short(), (0 * ones).int()
        time_step = TimeStep(step_type, 0 * ones, ones, observation, before, env_id, {})
        state = map_nest(partial(torch.as_tensor, device=ones.device), policy.initial_state(count))
        actions.append(checked_step(policy, "predict_step", time_step, state).output)
    policy.train(was_training)
    return actions


def score(space: Space, predicted: Nest, shown: Nest, usual: Nest, observation: Nest) -> HeldOutScore:
    """The actions are nests of [steps, ...], and `usual` holds some of those that were imitated.

    With an `observation`, the actions are positions. To stay where it stands then comes close to any
    of them, and does nothing, so a policy must do better than the reading that is nearest to each.
    """
    steps = len(leaves(shown)[0])
    vectors = [to_numpy(leaf).reshape(steps, -1) for leaf in leaves(observation) if leaf.ndim <= 2]
    readings = np.hstack(vectors) if vectors else None

    def errors(leaf: Space, *parts: torch.Tensor) -> Array:
        """Returns [3, elements]: those of the policy, of the usual action and of the nearest reading."""
        predicted, shown, usual = (to_numpy(each).reshape(len(each), -1).astype(np.float64) for each in parts)
        if not isinstance(leaf, spaces.Box):
            commonest = [
                values[counts.argmax()]
                for values, counts in (np.unique(each, return_counts=True) for each in usual.T)
            ]
            return np.mean([predicted != shown, *[shown != commonest] * 2], axis=1)
        width = np.ptp(np.array(bounds(leaf), np.float64), axis=0).ravel()
        half = np.maximum(np.where(width < NO_BOUND, width, np.ptp(usual, axis=0)) / 2, 1e-30) + (width == 0)
        own, constant = (np.abs(each - shown).mean(0) for each in (predicted, np.median(usual, axis=0)))
        still = (
            constant if readings is None else [np.abs(readings.T - each).mean(1).min() for each in shown.T]
        )
        return np.array([own, constant, np.minimum(still, constant)]) / half

    parts = leaves(map_nest(errors, space_nest(space), predicted, shown, usual))
    own, constant, still = np.concatenate(parts, axis=1).mean(1).tolist()
    rule = "standing still" if still < constant else "always giving the usual action"
    return HeldOutScore(own, still, rule, steps)
