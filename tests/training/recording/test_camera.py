import gymnasium as gym
import numpy as np
import pytest
from fakes import Plant
from films import Screen
from gymnasium import spaces

from alf_async.training.recording.camera import Camera

GREY = np.arange(40 * 36).reshape(40, 36, 1).astype(np.uint8)
COLOUR = np.concatenate([GREY, GREY // 2, GREY // 3], axis=2)


def box(image, low=0, high=255):
    return spaces.Box(low, high, image.shape, image.dtype)


@pytest.mark.parametrize(
    ("image", "bounds", "expected"),
    [
        (COLOUR, (0, 255), COLOUR),
        (COLOUR.transpose(2, 0, 1), (0, 255), COLOUR),
        (np.concatenate([COLOUR, GREY], axis=2), (0, 255), COLOUR),
        (np.stack([0 * COLOUR, COLOUR]), (0, 255), COLOUR),
        (GREY[..., 0], (0, 255), GREY),
        (np.stack([0 * GREY[..., 0]] * 3 + [GREY[..., 0]]), (0, 255), GREY),
        (COLOUR / np.float32(127.5) - 1, (-1, 1), COLOUR),
        (GREY * np.float32(7), (-np.inf, np.inf), GREY),
    ],
)
def test_an_env_that_cannot_render_shows_its_observation(image, bounds, expected):
    camera = Camera(Plant(), spaces.Dict(arm=Plant.observation_space, eye=box(image, *bounds)))
    np.testing.assert_array_equal(camera.take({"arm": np.zeros(3), "eye": image}), expected, strict=True)


def test_pendulum_renders_without_having_been_asked_to_and_has_its_own_speed():
    with gym.make("Pendulum-v1") as env:
        camera = Camera(env, env.observation_space)
        frame = camera.take(env.reset(seed=0)[0])
    assert (frame.shape, camera.step_seconds) == ((500, 500, 3), 0.05)
    assert frame.min() == 0 and frame.max() == 255


def test_a_render_that_fails_gives_way_to_the_observation(caplog):
    camera = Camera(Screen(fault="raise@render"), box(COLOUR))
    assert all((camera.take(COLOUR) == COLOUR).all() for _ in range(2))
    assert caplog.text.count("the gripper is too hot") == 1


def test_another_render_mode_is_left_alone():
    env = Screen()
    env.render_mode = "human"
    assert not Camera(env, env.observation_space).has_picture
    assert env.render_mode == "human"


SMALL = np.full((10, 4), 7, np.uint8)
TILED = np.hstack([COLOUR, np.pad(np.dstack([SMALL] * 3), [(0, 30), (0, 0), (0, 0)])])


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([COLOUR, SMALL], TILED),
        ((COLOUR / 255, SMALL), TILED),
        ({"front": COLOUR, "wrist": SMALL}, TILED),
        (np.stack([COLOUR, COLOUR]), np.hstack([COLOUR, COLOUR])),
        ([COLOUR], COLOUR),
        (COLOUR.tolist(), COLOUR),
    ],
)
@pytest.mark.parametrize("is_vector", [False, True])
def test_several_rendered_cameras_stand_side_by_side(frames, expected, is_vector):
    env = Screen()
    env.render = lambda: frames
    camera = Camera(gym.vector.SyncVectorEnv([lambda: env]) if is_vector else env, env.observation_space)
    np.testing.assert_array_equal(camera.take(None), expected, strict=True)


def test_several_observed_cameras_stand_side_by_side():
    camera = Camera(Plant(), spaces.Dict(front=box(COLOUR), wrist=box(np.tile(SMALL, 2))))
    picture = camera.take({"front": COLOUR, "wrist": np.tile(SMALL, 2)})
    np.testing.assert_array_equal(picture[:, :40], TILED)
