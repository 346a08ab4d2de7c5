"""Makes an env of ROS 2 topics, and prior data of bags, with no ROS installation."""

from alf_async.core.imports import require_extra

require_extra("ros2", "cyclonedds", "rosbags")

from alf_async.integrations.ros2.env import Ros2Env  # noqa: E402

__all__ = ["Ros2Env"]
