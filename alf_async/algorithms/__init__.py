"""The built-in algorithms, and the base classes for your own."""

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm, Progress, Task, Update
from alf_async.algorithms.dqn import DqnAlgorithm
from alf_async.algorithms.ppo import PpoAlgorithm
from alf_async.algorithms.sac import SacAlgorithm
from alf_async.algorithms.td3 import Td3Algorithm
from alf_async.algorithms.xqc import XqcAlgorithm
from alf_async.replay.batches import Batch, Rollout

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
