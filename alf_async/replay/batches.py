"""What algorithms learn from: tensors on the learner's device, after the data transformers.

Observations and actions keep the dtypes and ranges of their spaces, so images are still uint8.
"""

from typing import NamedTuple

import torch

from alf_async.core.nest import Nest


class Batch(NamedTuple):
    """Transitions of up to n steps, cut short at an episode's end or a gap. Each field is [batch, ...].

    The target of a value is `reward + discount * value(next_observation)`.
    """

    observation: Nest
    action: Nest
    reward: torch.Tensor  # the discounted sum over the steps
    discount: torch.Tensor  # gamma to the power of the steps; 0 after termination
    next_observation: Nest
    weight: torch.Tensor  # corrects for prioritised sampling; otherwise ones


class Rollout(NamedTuple):
    """One-step transitions, sorted by env and then by time. Each field is [steps, ...]."""

    observation: Nest
    action: Nest
    reward: torch.Tensor
    discount: torch.Tensor  # 0 after termination, else 1; gamma is not applied
    next_observation: Nest
    continued: torch.Tensor  # bool: the next entry starts where this one ends
    policy_state: Nest  # what the acting policy was given with `observation`
    policy_info: Nest  # what it recorded with `action`
