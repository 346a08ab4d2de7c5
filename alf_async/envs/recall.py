"""A small task that no policy can solve without memory. Its id is `alf_async.envs.recall:Recall-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array


class Recall(gym.Env[Array, Any]):
    """Shows one of `cues` at the start, and asks for it `delay` steps later. The right answer earns 1.

    The observation is the one-hot cue, blank after the start, and a flag that is 1 when the answer is due.
    Guessing earns 1 / cues.
    """

    def __init__(self, cues: int = 4, delay: int = 8) -> None:
        if cues < 2 or delay < 1:
            raise ConfError(f"Recall needs 2 or more cues and a delay of 1 or more, not {cues} and {delay}.")
        self.observation_space = spaces.Box(0, 1, (cues + 1,), np.float32)
        self.action_space = spaces.Discrete(cues)
        self._cues, self._delay = cues, delay
        self._cue = self._age = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._age = int(self.np_random.integers(self._cues)), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        answered = self._age == self._delay
        self._age += 1
        return self._observation(), float(answered and action == self._cue), answered, False, {}

    def _observation(self) -> Array:
        observation = np.zeros(self._cues + 1, np.float32)
        observation[self._cue] = self._age == 0
        observation[-1] = self._age == self._delay
        return observation


gym.register("Recall-v0", f"{__name__}:Recall")
