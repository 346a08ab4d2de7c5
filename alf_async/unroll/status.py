"""What the two ends of an unroller share: requests and counters in shared memory, and the handshake."""

import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.ring import Ring

if TYPE_CHECKING:  # the gateway to Ray does without torch
    from alf_async.core.layout import Layout
    from alf_async.unroll.policy.weights import WeightsLayout

REQUESTS: dict[str, Any] = {
    "pause_wanted": ctypes.c_bool,
    "run_has_failed": ctypes.c_bool,  # the stop is because of a failure outside this unroller
    "greedy_episodes_wanted": ctypes.c_int64,  # in all; they need the option `greedy_episodes`
    "extra_steps": ctypes.c_int64,  # steps beyond its share, taken over from a lost node
    # Ends the episode that has a certain row: 1 + its sequence number * the number of envs + its env.
    "end_wanted": ctypes.c_int64,
    "levels_granted": ctypes.c_int64,  # how many of its level_seeds it may take
}
COUNTERS: dict[str, Any] = {
    "greedy_episodes_done": ctypes.c_int64,
    "paused": ctypes.c_bool,
    "acting_version": ctypes.c_int64,
    "env_steps": ctypes.c_int64,
    "missed_ticks": ctypes.c_int64,
    "dropped_steps": ctypes.c_int64,
    "steps_without_action": ctypes.c_int64,
    "violations": ctypes.c_int64,  # of the info_limits
    "constant_bits": ctypes.c_uint64,  # as plant/calm.py makes them
    "levels_taken": ctypes.c_int64,
    "gpu_bytes": ctypes.c_int64,
    "outcome": ctypes.c_int32,  # an Outcome, which the link copies from the plant's records
}


class Status(ctypes.Structure):
    """The trainer's requests and the tick's counters.

    Each field has one writer and says nothing about other memory, so the order of writes does not matter.
    """

    _fields_ = (
        ("posted_version", ctypes.c_int64),  # of the newest weights in the mailbox
        *REQUESTS.items(),
        *COUNTERS.items(),
    )


class Handshake(NamedTuple):
    """What an unroller sends once its env is open and its policy is built. Nothing has moved yet."""

    layout: "Layout"
    weights: "WeightsLayout"
    num_envs: int
    ring: Ring
    mailbox: Mailbox
    backend: str  # the runner's name
    fallback_reason: str | None  # why another runner was passed over for torch's
    worker_pids: list[int]
    has_safe_stop: bool
    notes: list[str]  # for the user, on how commands reach the envs
    policy_process: tuple[int, int] | None  # its id and GPU bytes, if the policy has one of its own
