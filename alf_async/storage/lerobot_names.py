"""Where each leaf of an observation or action lies among a LeRobot dataset's features, by convention."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.images import has_channels_last, is_image
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import space_nest

REWARD, DONE, TRUNCATED, SUCCESS = "next.reward", "next.done", "next.truncated", "next.success"
IS_IDLE = "complementary_info.is_idle"  # our own: nobody was at the controls
JOINED = {"observation": "observation.state", "action": "action"}  # the features that several leaves share


class Leaf(NamedTuple):
    name: str  # such as observation/arm/q
    space: Any
    own_feature: str  # where it is when it is not joined with others

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def key(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def column(self) -> str:
        """In the row that its step leads to, for an action."""
        return f"prev_{self.name}" if self.group == "action" else self.name

    @property
    def is_video(self) -> bool:
        return self.group == "observation" and _is_rgb(self.space)

    @property
    def is_joined(self) -> bool:
        """LeRobot's policies read `observation.environment_state` apart from the robot's own state."""
        is_apart = is_image(self.space) or self.name == "observation/environment_state"
        return self.group == "action" or not is_apart

    @property
    def has_channels_first(self) -> bool:
        return is_image(self.space) and len(self.shape) == 3 and not has_channels_last(self.space)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def element_names(self) -> list[str]:
        return [f"{self.name}.{index}" for index in range(int(np.prod(self.shape)))]


def leaves_of(layout: Layout) -> list[Leaf]:
    """Those that hold values."""
    found = []
    for group, space in [("observation", layout.observation_space), ("action", layout.action_space)]:
        parts = {path: leaf for path, leaf in leaves_with_paths(space_nest(space)) if 0 not in leaf.shape}
        cameras = Counter(path[-1:] for path, leaf in parts.items() if _is_rgb(leaf))
        for path, leaf in parts.items():
            feature = ".".join([group, *map(str, path)]) if path else f"{group}.values"
            if group == "observation" and _is_rgb(leaf):
                keys = path[-1:] if cameras[path[-1:]] == 1 else path
                feature = f"observation.images.{'.'.join(map(str, keys))}" if path else "observation.image"
            found.append(Leaf(path_name(group, path), leaf, feature.replace("/", "_")))
    return found


def _is_rgb(leaf: Any) -> bool:
    if not (is_image(leaf) and leaf.dtype == np.uint8 and len(leaf.shape) == 3):
        return False
    return leaf.shape[2 if has_channels_last(leaf) else 0] == 3
