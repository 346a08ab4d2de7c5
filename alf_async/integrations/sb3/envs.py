"""The stand-ins that a Stable-Baselines3 model is given in place of the env."""

import time
from collections import deque
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.nest import map_nest
from alf_async.core.spaces import Array, Space
from alf_async.core.steps import StepType
from alf_async.core.transitions import TransitionPairer
from alf_async.unroll.group import UnrollerGroup


def _out_of_reach(*_: Any, **__: Any) -> NoReturn:
    raise ConfError(
        "The model's env is a stand-in: the real one is open only in the unroller's process, during "
        "learn_in_real_time. To evaluate or to call model.learn, make another env."
    )


class SpacesOnlyEnv(gym.Env[Any, Any]):
    """Has the env's spaces, which is enough to build a model on, and refuses to be stepped."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    reset = step = _out_of_reach


class RecordedStep(NamedTuple):
    """The row before one call of `env.step`, and the row after it."""

    before: Rows
    after: Rows

    @property
    def ends_episode(self) -> bool:
        return bool(self.after["step_type"][0] == StepType.LAST)


class PlaybackEnv(DummyVecEnv):
    """Plays back the steps that the unroller has made, one for each call of `advance`.

    It is a DummyVecEnv because EvalCallback warns of a training env of any other class.
    """

    def __init__(self, unroller: UnrollerGroup) -> None:
        super().__init__([lambda: SpacesOnlyEnv(unroller.observation_space, unroller.action_space)])
        self.unroller = unroller
        self.waiting: deque[RecordedStep] = deque()
        self.follows_on = False  # whether the current step began where the one before it ended
        self._layout = unroller.layout
        self._pairer = TransitionPairer(unroller.layout)
        self._current = RecordedStep(self._layout.empty(1), self._layout.empty(1))
        self._played = True
        self._started_at = time.monotonic()

    def fetch(self, rows: int = 0) -> None:
        """Waits for that many rows, or with 0 takes those that are there."""
        before, after = self._pairer.pair(self.unroller.gather_unroll_results(rows).rows)
        self.waiting.extend(RecordedStep(before[at : at + 1], after[at : at + 1]) for at in range(len(after)))

    def advance(self) -> Array | None:
        """Waits for the next step and returns its action, or None if the unroller has finished."""
        while not self.waiting:
            if self.unroller.finished:
                return None
            self.fetch(1)
        previous, self._current, self._played = self._current, self.waiting.popleft(), False
        before = self._current.before[0]
        self.follows_on = bool(
            before["step_type"] != StepType.FIRST and before["sequence"] == previous.after["sequence"][0]
        )
        return np.array(self._layout.view(self._current.after, "prev_action"))

    @property
    def ends_episode(self) -> bool:
        return self._current.ends_episode

    def reset(self) -> Any:
        """Returns the observation that the current step began with. The real env is not reset."""
        return self._observation(self._current.before)

    def step_wait(self) -> Any:
        if self._played:
            _out_of_reach()
        self._played = True
        after, done = self._current.after, self._current.ends_episode
        info: dict[str, Any] = {
            key: np.array(column[0]) if column.ndim > 1 else column.item()
            for key, column in self._layout.view(after, "env_info").items()
            if not np.isnan(column).all()
        }
        info["TimeLimit.truncated"] = done and bool(after["discount"][0])
        if done:
            info["terminal_observation"] = map_nest(lambda leaf: leaf[0], self._observation(after))
            info["episode"] = {  # These are the unroller's own counts, which include any dropped steps.
                "r": round(after["episode_return"].item(), 6),
                "l": after["episode_length"].item(),
                "t": round(time.monotonic() - self._started_at, 6),
            }
        return self._observation(after), np.array(after["reward"]), np.array([done]), [info]

    def _observation(self, rows: Rows) -> Any:
        return map_nest(np.array, self._layout.view(rows, "observation"))

    set_attr = env_method = _out_of_reach
