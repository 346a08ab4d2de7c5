"""A timeout may be as large as a float can be, wherever it is added up or handed to a timer."""

import math
import sys
import threading
from functools import partial

import pytest
from fake_policies import Constant
from fakes import Plant
from internal.unroll import Activity, Heartbeat, TokenPipe, Watchdog, wait_readable

from alf_async import AsyncUnroller

HUGE = {f"{name}_timeout": sys.float_info.max for name in ("step", "reset", "start", "stop", "action")}


@pytest.mark.system
@pytest.mark.parametrize(
    "options", [{"inference": "server", "env_processes": True}, {"inference": "background"}]
)
def test_every_process_takes_the_largest_timeouts(log, options):
    with AsyncUnroller(partial(Plant, log.path), Constant, step_interval=0.01, **HUGE, **options) as unroller:
        unroller.update_parameter(Constant())
        for timeout in (1e308, math.inf, 10**400):
            assert len(unroller.gather_unroll_results(3, timeout=timeout).rows) == 3
        unroller.pause()
        assert log.events()[-1] == "safe_stop"
    log.assert_stopped_safely()


def test_the_watchdog_makes_a_shutdown_step_that_has_no_limit():
    calls, abandoned = [], threading.Event()

    def get_stuck():  # in a thread, which no signal interrupts
        watchdog = Watchdog(Heartbeat(), lambda error: None, abandoned.set)
        watchdog.shutdown_steps = lambda: [
            (Activity(b"", math.inf), partial(calls.append, n)) for n in (1, 2)
        ]
        watchdog.begin(Activity(b"stuck", 0))
        abandoned.wait(30)
        watchdog._finished.set()

    (thread := threading.Thread(target=get_stuck)).start()
    thread.join()
    assert abandoned.is_set() and calls == [1, 2]


def test_a_wait_without_end_returns_when_there_is_news():
    (pipe := TokenPipe()).put(7)
    wait_readable([pipe], math.inf)
    assert pipe.take() == 7
