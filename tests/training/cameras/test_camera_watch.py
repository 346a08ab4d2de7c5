"""A camera that freezes or goes black is named, and a sound one is not."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from internal.core import Layout
from internal.unroll import UnrollOptions

from alf_async import StepType
from alf_async.training.observers.cameras import Cameras

STEPS, SHAPE = 200, (48, 16, 3)
BYTES = spaces.Box(0, 255, SHAPE, np.uint8)
NOISY = np.random.default_rng(0).integers(120, 130, (STEPS, *SHAPE)).astype(np.uint8)
AGE = np.arange(STEPS)


def drawn(places, line=0):
    """A dot on a grey ground, without noise."""
    frames = np.full_like(NOISY, 90)
    frames[AGE, line, places % SHAPE[1]] = 250
    return frames


def then(frames, later):
    return np.concatenate([frames[:50], np.broadcast_to(later, frames.shape)[50:]]).astype(frames.dtype)


def told(caplog, frames, interval=0.1, box=BYTES, episode=STEPS):
    layout = Layout(spaces.Dict(scene=BYTES, wrist=box), spaces.Discrete(2))
    rows = layout.empty(STEPS)
    rows["observation/scene"], rows["observation/wrist"] = NOISY, frames
    rows["step_type"] = np.where(AGE % episode, StepType.MID, StepType.FIRST)
    cameras = Cameras(layout, UnrollOptions(step_interval=interval))
    for part in np.array_split(rows, 7):
        cameras.add(part)
    cameras.conclude()
    assert "scene" not in caplog.text
    return caplog.text


@pytest.mark.parametrize(
    ("frames", "interval", "fault", "steps"),
    [
        (then(NOISY, NOISY[49]), 0.1, "frozen", 150),
        (then(NOISY, NOISY[49]), 0, "frozen", 150),
        (NOISY[0 * AGE], 0.1, "frozen", 199),
        (drawn(np.minimum(AGE, 49)), 0.1, "frozen", 150),
        (then(NOISY, 0), 0.1, "black", 150),
        (then(NOISY, 0), 0, "black", 150),
        (then(NOISY, NOISY % 4), 0.1, "black", 150),
        (0 * NOISY, 0.1, "black", 200),
    ],
    ids=[
        "freezes",
        "unpaced",
        "never_moved",
        "without_noise",
        "black",
        "unpaced_black",
        "covered",
        "never_lit",
    ],
)
def test_a_fault_is_named_once_and_its_steps_are_counted(caplog, frames, interval, fault, steps):
    text = told(caplog, frames, interval)
    assert text.count(f"observation/wrist has been {fault}") == 1
    assert f"frozen or black for {steps} steps" in text


@pytest.mark.parametrize(
    ("frames", "more"),
    [
        (NOISY[AGE // 15], {}),
        (drawn(AGE // 40), {}),
        (drawn(AGE, line=1), {}),
        (drawn(0 * AGE), {"interval": 0}),
        (NOISY[AGE // 30], {"episode": 30}),
        (
            np.where(AGE[:, None, None, None] == 3, 65535, NOISY.astype(int) * 8),
            {"box": spaces.Box(0, 65535, SHAPE, np.uint16)},
        ),
    ],
    ids=["slow_camera", "rests", "small_motion", "still_simulator", "goal_picture", "error_code"],
)
def test_a_sound_picture_is_not_named(caplog, frames, more):
    assert not told(caplog, frames, **more)


class Freezing(gym.Env):
    observation_space, action_space = spaces.Dict(wrist=BYTES), spaces.Box(-1, 1, (1,))
    _steps = 0

    def reset(self, *, seed=None, options=None):
        return {"wrist": NOISY[min(self._steps, 10)]}, {}

    def step(self, action):
        self._steps += 1
        return self.reset()[0], 0.0, False, self._steps % 20 == 0, {}


gym.register("Freezing-v0", Freezing)


@pytest.mark.parametrize("command", ["train", "collect"])
def test_both_commands_name_it(runs, command):
    (runs.folder / "conf.gin").write_text(
        "create_environment.env_name = 'training.cameras.test_camera_watch:Freezing-v0'\n"
        "TrainerConfig.algorithm_ctor = @SacAlgorithm\nTrainerConfig.async_unroll = False\n"
        "TrainerConfig.num_env_steps = 100\nTrainerConfig.replay_buffer_length = 1000\n"
    )
    run = runs.start([sys.executable, "-m", f"alf_async.{command}", "--conf=conf.gin", "--root_dir=root"])
    assert "The camera observation/wrist has been frozen" in run.finish().output
