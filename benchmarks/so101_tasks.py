"""Two tasks for the SO-101 of so101-nexus, in which it must touch a cube."""

from typing import Any

import gymnasium as gym
import numpy as np

REACH = 0.0476777  # metres: the cube's radius and the env's margin, within which the env ends the episode


class SparseTouch(gym.Wrapper):
    """It has Gymnasium's goal interface, and no reward short of the goal.

    It observes the joints' positions and speeds. The gripper's place is to become the cube's.
    """

    def __init__(self) -> None:
        super().__init__(gym.make("so101_nexus.mujoco:MuJoCoTouch-v1"))
        sizes = {"observation": 12, "achieved_goal": 3, "desired_goal": 3}
        self.observation_space = gym.spaces.Dict(
            {name: gym.spaces.Box(-np.inf, np.inf, (size,)) for name, size in sizes.items()}
        )

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < REACH) - 1.0

    def reset(self, **options: Any) -> tuple[Any, dict]:
        return _with_goals(self.env.reset(**options)[0]), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        state, _, terminated, truncated, info = self.env.step(action)
        seen = _with_goals(state)
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, terminated, truncated, {"is_success": info["success"]}


def _with_goals(state: np.ndarray) -> dict[str, np.ndarray]:
    return {"observation": state[:12], "achieved_goal": state[12:15], "desired_goal": state[21:24]}


def lasting_touch() -> gym.Env:
    """It has the env's own reward. A touch does not end the episode, or hovering would earn more."""
    from so101_nexus.config import TouchConfig

    return gym.make("so101_nexus.mujoco:MuJoCoTouch-v1", config=TouchConfig(terminate_on_success=False))


gym.register("SparseTouch-v0", SparseTouch)
gym.register("LastingTouch-v0", lasting_touch)
