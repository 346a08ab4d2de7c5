import gymnasium as gym
from internal.core import Layout
from internal.unroll import Staging

from alf_async import StepType


def test_an_endless_task_goes_on_when_its_length_fills_the_column():
    staging = Staging(Layout(gym.spaces.Discrete(2), gym.spaces.Discrete(2)), 2, 0, 0.0)
    rows = staging.rows
    rows["step_type"], rows["sequence"], rows["episode_length"] = StepType.MID, 2**31 - 1, [2**31 - 1, 7]
    rows["episode_return"], rows["reward"] = 2.0**31, [0.5, -1]
    staging.record_step(1.0, 0.1, 0.0, 0)
    assert rows["sequence"].tolist() == [2**31] * 2
    assert rows["episode_length"].tolist() == [0, 8]
    assert rows["episode_return"].tolist() == [2**31 + 0.5, 2**31 - 1]
