"""An env that rewards an action with 1 if it names the step at which it arrives, and a policy that does."""

import time

import numpy as np
from probes import Timed

import alf_async as alf

_PERIOD = 500  # steps, after which the numbers begin again


@alf.configurable
class NumberedSteps(Timed):
    """The run is one episode, so that no reset hides or adds a late period."""

    def __init__(self, log: str, steps: int) -> None:
        super().__init__(log, steps, episode=steps)

    def _numbered(self, observation: np.ndarray) -> np.ndarray:
        return np.append(np.float32(self._count % _PERIOD / _PERIOD), observation[1:])

    def reset(self, **arguments: object) -> tuple:
        observation, info = super().reset(**arguments)
        return self._numbered(observation), info

    def step(self, action: np.ndarray) -> tuple:
        is_right = round(float(action[0]) * _PERIOD) == self._count % _PERIOD
        observation, _, *rest = super().step(action)
        return self._numbered(observation), float(is_right), *rest


@alf.configurable
def name_the_steps(observation: np.ndarray, committed: object = None) -> np.ndarray:
    """Asked for a chunk, it first keeps a core and the interpreter lock for 50 to 250 ms."""
    if committed is None:
        return np.full(6, observation[0])
    until = time.monotonic() + np.random.uniform(0.05, 0.25)
    while time.monotonic() < until:
        pass
    steps = round(float(observation[0]) * _PERIOD) + np.arange(len(committed.actions))
    return np.repeat(steps[:, None] % _PERIOD / _PERIOD, 6, axis=1)
