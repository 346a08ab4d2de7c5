"""Data transformers stand between the env's raw steps and the algorithm, for acting and learning alike."""

from alf_async.transformers.actions import ActionHistory
from alf_async.transformers.frames import FrameStacker
from alf_async.transformers.normalizers import ObservationNormalizer, RewardNormalizer
from alf_async.transformers.rewards import RewardClipping, RewardScaling
from alf_async.transformers.transformer import DataTransformer

__all__ = [
    "ActionHistory",
    "DataTransformer",
    "FrameStacker",
    "ObservationNormalizer",
    "RewardClipping",
    "RewardNormalizer",
    "RewardScaling",
]
