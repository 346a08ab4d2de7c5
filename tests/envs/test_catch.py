import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

CATCH = "alf_async.envs.catch:Catch-v0"


def test_passes_the_checks_of_gymnasium():
    check_env(gym.make(CATCH).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("aim", [0, 1], ids=["at-the-ball", "beside-it"])
def test_the_image_shows_how_to_catch_the_ball(seed, aim):
    env = gym.make(CATCH)
    image, _ = env.reset(seed=seed)
    rewards, terminated = [], False
    while not terminated:
        ball, paddle = (image[..., colour].max(0).argmax() // 4 for colour in (0, 2))
        image, reward, terminated, _, _ = env.step(1 + np.sign((ball ^ aim) - paddle))
        rewards.append(reward)
    assert rewards == [0] * 8 + [-1 if aim else 1]


def test_refuses_a_grid_with_no_room_to_fall():
    with pytest.raises(ValueError, match="at least 2 rows"):
        gym.make(CATCH, rows=1)
