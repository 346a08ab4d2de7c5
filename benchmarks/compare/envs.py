"""The envs that all contenders step. They take the times themselves, so no contender's own are trusted.

Sample Factory imports this too, with gymnasium 0.29 and without alf_async.
"""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from probes import Idle

from compare.stamps import own_stamps, shared_interval, trial_folder

_SPIN_SECONDS = 0.0004  # as alf_async has it
_CAMERA = gym.spaces.Box(0, 255, (224, 224, 3), np.uint8)


class Cameras(Idle):
    """Two RGB cameras that show noise, prepared in advance."""

    observation_space = gym.spaces.Dict(front=_CAMERA, wrist=_CAMERA)

    def __init__(self) -> None:
        super().__init__()
        frames = np.random.default_rng(0).integers(256, size=(13, 2, *_CAMERA.shape), dtype=np.uint8)
        self._observations = [{"front": front, "wrist": wrist} for front, wrist in frames]

    # Each observation is a new dict, since TorchRL adds its own keys to the one that it gets.

    def reset(self, **arguments: Any) -> tuple[dict, dict]:
        observation, info = super().reset(**arguments)
        return dict(observation), info

    def step(self, action: np.ndarray) -> tuple:
        observation, *rest = super().step(action)
        return dict(observation), *rest


class Stamped(gym.Wrapper):
    """Notes when each `step` is entered, and the end and return of each episode."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._steps, self._episodes, self._return = own_stamps("steps"), own_stamps("episodes"), 0.0

    def step(self, action: Any) -> Any:
        self._steps.add(time.monotonic())
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._return += reward
        if terminated or truncated:
            self._episodes.add_now()
            self._episodes.add(self._return)
            self._return = 0.0
        return result


class Paced(gym.Wrapper):
    """Gives a peer the clock that it lacks, by our own rules: absolute deadlines, sleep, spin, no bursts.

    It waits inside `step`, so the peer's jitter is hidden whenever the peer is in time. The peer keeps its
    own priority. The command sets the interval, and changes it without a new start.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._interval, self._deadline = shared_interval(trial_folder()), 0.0

    def step(self, action: Any) -> Any:
        if interval := self._interval[0]:
            if (slack := self._deadline - _SPIN_SECONDS - time.monotonic()) > 0:
                time.sleep(slack)
            self._deadline = next_deadline(self._deadline, spin_until(self._deadline), interval)
        return self.env.step(action)


def spin_until(deadline: float) -> float:
    while (now := time.monotonic()) < deadline:
        pass
    return now


def next_deadline(deadline: float, now: float, interval: float) -> float:
    """After a late tick, skips those that would follow within half an interval."""
    return deadline + interval * (1 + int((now - deadline) / interval + 0.5))


def bare_env(name: str) -> gym.Env:
    if name == "CartPole":
        return gym.make("CartPole-v1", disable_env_checker=True)
    return {"Idle": Idle, "Cameras": Cameras}[name]()


def stamped_env(name: str) -> gym.Env:
    return Stamped(bare_env(name))


gym.register("Stamped-v0", stamped_env, order_enforce=False)
