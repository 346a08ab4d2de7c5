"""Sets up the process of a command that drives a plant, and makes it exit. It imports nothing heavy."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from alf_async.training.terminal.signals import Signals
from alf_async.training.terminal.streams import finish_output, make_output_patient
from alf_async.unroll.process.output import shield_our_logger, watch_prompts

_EXIT_SECONDS = 3


def run_command(main: Callable[[Signals], int]) -> NoReturn:
    signals = Signals()
    signals.install()
    make_output_patient()
    shield_our_logger()
    watch_prompts()
    code = 1
    try:
        code = main(signals)
    finally:
        finish_output(2)
        timer = threading.Timer(_EXIT_SECONDS, _exit_despite_threads, [code])
        timer.daemon = True
        timer.start()
    sys.exit(code)


def _exit_despite_threads(code: int) -> None:
    """Python waits for ever for a thread that is no daemon."""
    left = [each.name for each in threading.enumerate() if not each.daemon and each.is_alive()]
    if left := [name for name in left if name != threading.main_thread().name]:
        logging.getLogger("alf_async").warning(
            "Exiting although these threads still run: %s. End them in the env's close().", ", ".join(left)
        )
        os._exit(code)
