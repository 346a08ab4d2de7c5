"""The floor: a loop that does nothing but spin on the clock, in the command's own process.

Targets are judged by the one that has the machine to itself. The other is shown because a learner keeps the
other cores busy too, and on a virtual machine that alone can make a loop late.
"""

import contextlib
import os
import sys
import time

import numpy as np

from alf_async.unroll.realtime.machine import usable_cores
from compare.envs import next_deadline, spin_until
from compare.figures import Figures, steadiness
from compare.stage import Stage

_LOAD = [sys.executable, "-c", "while True: pass"]
_NICE = -15  # as our unroller takes where it may; without it, the floor and so the limits would be too high


def measure(stage: Stage, interval: float, seconds: float, busy: bool) -> Figures:
    times = np.ones(2 + int(seconds * stage.settings.scale / interval))
    with contextlib.ExitStack() as stack:
        for _ in usable_cores()[1:] if busy else []:
            stack.enter_context(stage.running(_LOAD))
        stack.callback(os.setpriority, os.PRIO_PROCESS, 0, os.nice(0))
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, _NICE)
        deadline = time.monotonic() + 0.1  # lets the scheduler spread the loads
        for index in range(len(times)):
            times[index] = now = spin_until(deadline)
            deadline = next_deadline(deadline, now, interval)
    return steadiness(times, interval)
