"""Makes an env of any LeRobot `Robot`, and a person's takeover of any `Teleoperator`."""

from alf_async.integrations.lerobot.env import LeRobotEnv

__all__ = ["LeRobotEnv"]
