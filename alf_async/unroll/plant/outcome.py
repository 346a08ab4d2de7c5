"""What has become of a plant. Messages, exit codes and summary.json are all derived from this record."""

import ctypes
import enum
from collections.abc import Sequence

from alf_async.unroll.realtime.memory import SharedBlock


class Outcome(enum.IntEnum):
    """The state in which a plant was left. Worse outcomes are larger, so `max` stands for a batch."""

    UNMOVED = 0
    STOPPED = 1
    EMERGENCY_STOPPED = 2
    NO_WAY_TO_STOP = 3
    STOP_IN_DOUBT = 4
    NOT_STOPPED = 5  # this is also the outcome while the plant runs
    STOP_FAILED = 6

    @property
    def may_be_moving(self) -> bool:
        """Whether the plant may still be moving, although it was to be stopped."""
        return self >= Outcome.NOT_STOPPED


_WORDS = {
    Outcome.UNMOVED: "has not been moved",
    Outcome.STOPPED: "was stopped safely",
    Outcome.EMERGENCY_STOPPED: "was stopped by emergency_stop",
    Outcome.NO_WAY_TO_STOP: "may not be at rest, since an env has no safe_stop() and no safe_action is set",
    Outcome.STOP_IN_DOUBT: "may not have got the whole safe_action, or the calm command in its place",
    Outcome.NOT_STOPPED: "is not known to have been stopped, and MAY STILL BE MOVING",
    Outcome.STOP_FAILED: "MAY STILL BE MOVING, since a call to stop it failed",
}


def describe(outcomes: Sequence[Outcome]) -> str:
    """Returns a sentence on what became of the plants, given the outcome of each unroller."""
    if len(set(outcomes)) == 1:
        return f"{'The' if len(outcomes) == 1 else 'Each'} plant {_WORDS[outcomes[0]]}."
    return " ".join(f"The plant of unroller {index} {_WORDS[each]}." for index, each in enumerate(outcomes))


def is_worth_telling(outcomes: Sequence[Outcome], is_real_time: bool) -> bool:
    """Whether a plant may not be at rest. One that waits for each step is fine without a way to stop."""
    worst = max(outcomes, default=Outcome.UNMOVED)
    return worst > Outcome.STOPPED and (is_real_time or worst is not Outcome.NO_WAY_TO_STOP)


def summary_names(outcomes: Sequence[Outcome]) -> list[str]:
    return [outcome.name.lower() for outcome in outcomes]


def from_summary_names(names: object) -> list[Outcome]:
    """Reads outcomes back from summary.json. The list is empty if the file holds anything else."""
    known = dict(zip(summary_names([*Outcome]), Outcome, strict=True))
    if isinstance(names, list) and all(str(name) in known for name in names):
        return [known[name] for name in names]
    return []


def stop_plan(has_safe_stop: bool, has_safe_action: bool, has_hold: bool, has_emergency_stop: bool) -> str:
    """Returns the message that tells the user, at the start, how the plant will be stopped."""
    command = ["the safe_action"] if has_safe_action else ["holding its last position"] * has_hold
    means = " and ".join(["its safe_stop()"] * has_safe_stop + command)
    plan = (
        f"The plant will be stopped by {means}."
        if means
        else "Found no way to stop the plant at a pause or the end. Unless it is a simulator, give each env "
        "a safe_stop(), or set a safe_action or, if it takes positions, a hold_action."
    )
    if has_emergency_stop:
        return f"{plan} If the unroller dies, emergency_stop runs."
    return f"{plan} There is no emergency_stop for a crash of the unroller." if means else plan


class StopRecord(ctypes.Structure):
    """The state of one process that holds envs. It is in shared memory, and so outlives that process."""

    _fields_ = (
        ("pid", ctypes.c_int64),  # 0 until it opens an env
        ("outcome", ctypes.c_int32),
        ("is_closed", ctypes.c_bool),
        ("is_orderly", ctypes.c_bool),  # it ends because it was asked to or is done, and not by a failure
        ("is_guarded", ctypes.c_bool),  # emergency_stop is ready
    )


def new_records(count: int) -> SharedBlock:
    return SharedBlock(count * ctypes.sizeof(StopRecord))


def records_in(block: SharedBlock) -> list[StopRecord]:
    size = ctypes.sizeof(StopRecord)
    return [StopRecord.from_buffer(block.memory, start) for start in range(0, len(block.memory), size)]
