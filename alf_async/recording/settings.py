"""What is to be recorded, and where to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recording:
    """Paths are absolute, and on the machine that opens the env. Times are in seconds."""

    frame_rate: float  # the most frames for each second of the plant
    is_real_time: bool  # if so, frames are dropped rather than waited for
    patience: float  # otherwise, the longest that a step waits for the writer
    stop_patience: float  # the longest that `close` waits for it
    cores: Sequence[int]  # the writer's, in a real-time run

    folder: Path | None = None  # gets a folder for each episode
    file: Path | None = None  # gets all episodes as one video
    window_owner: int | None = None  # opens a window; closing it sends this process a Ctrl-C

    step_interval: float = 0.0  # of a paced env, to warn of a render that does not fit in it
    interval: int = 1  # the first episode is recorded, and those whose number this divides
    episodes_before: int = 0
    most_episodes: int | None = None  # whole ones
    at_plant_speed: bool = False  # slows an unpaced env down to the speed of its video
    is_required: bool = False  # a failure is then raised, though only before control begins or after it ends
