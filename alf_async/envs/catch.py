"""A small task with image observations. Its gymnasium id is `alf_async.envs.catch:Catch-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Image = NDArray[np.uint8]

_BALL = (255, 96, 0)
_PADDLE = (0, 160, 255)


class Catch(gym.Env[Image, np.int64]):
    """A ball falls one row per step. The actions move a paddle in the bottom row left, nowhere or right.

    The reward is +1 for catching the ball and -1 for missing it. Random play averages `2 / columns - 1`.
    """

    def __init__(self, rows: int = 10, columns: int = 10, cell_pixels: int = 4) -> None:
        if rows < 2 or columns < 1 or cell_pixels < 1:
            raise ValueError(
                f"Catch needs at least 2 rows, 1 column and 1 pixel for a cell, not {rows}, {columns} "
                f"and {cell_pixels}."
            )
        self._rows, self._columns, self._cell_pixels = rows, columns, cell_pixels
        self.observation_space = spaces.Box(0, 255, (rows * cell_pixels, columns * cell_pixels, 3), np.uint8)
        self.action_space = spaces.Discrete(3)
        self._ball_row = self._ball_column = self._paddle_column = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Image, dict[str, Any]]:
        super().reset(seed=seed)
        self._ball_row = 0
        self._ball_column, self._paddle_column = self.np_random.integers(self._columns, size=2).tolist()
        return self._draw(), {}

    def step(self, action: np.int64) -> tuple[Image, float, bool, bool, dict[str, Any]]:
        self._paddle_column = min(max(self._paddle_column + int(action) - 1, 0), self._columns - 1)
        self._ball_row += 1
        landed = self._ball_row == self._rows - 1
        reward = (1.0 if self._paddle_column == self._ball_column else -1.0) if landed else 0.0
        return self._draw(), reward, landed, False, {}

    def _draw(self) -> Image:
        cells = np.zeros((self._rows, self._columns, 3), np.uint8)
        cells[self._ball_row, self._ball_column] = _BALL
        cells[-1, self._paddle_column] = _PADDLE
        return cells.repeat(self._cell_pixels, axis=0).repeat(self._cell_pixels, axis=1)


gym.register("Catch-v0", f"{__name__}:Catch")
