"""The built-in algorithms, and the base classes for your own.

The settings below mean the same in each built-in algorithm that has them.

Args:
    encoder_ctor: Builds the [encoder](algorithms.md#encoders) of the observation.
    actor_hidden_sizes: The widths of the actor's layers.
    critic_hidden_sizes: The widths of each critic's layers.
    num_critics: How many critics learn side by side.
    critic_layer_norm: Normalises each hidden layer of the critics.
    gamma: The discount.
    learning_rate: Adam's rate at the start.
    final_learning_rate: The rate falls to this in a straight line, if the run has an end. None keeps it
        fixed.
    target_update_tau: The share of the way that a target network moves in an update.
    actor_update_period: How many updates the critics get for each one of the actor.
    initial_temperature: The weight of entropy against reward at the start.
    target_entropy: The temperature is tuned so that the policy keeps this much entropy.
    noise_color: `'white'` or `'pink'` [exploration noise](algorithms.md#exploration-noise).
    unbounded_action_range: How far an action goes where its Box has no bound.
"""

from alf_async.algorithms.algorithm import (
    Batch,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    Progress,
    Rollout,
    Task,
    Update,
)
from alf_async.algorithms.dqn import DqnAlgorithm
from alf_async.algorithms.ppo import PpoAlgorithm
from alf_async.algorithms.sac import SacAlgorithm
from alf_async.algorithms.td3 import Td3Algorithm
from alf_async.algorithms.xqc import XqcAlgorithm

__all__ = [
    "Batch",
    "DqnAlgorithm",
    "OffPolicyAlgorithm",
    "OnPolicyAlgorithm",
    "PpoAlgorithm",
    "Progress",
    "Rollout",
    "SacAlgorithm",
    "Task",
    "Td3Algorithm",
    "Update",
    "XqcAlgorithm",
]
