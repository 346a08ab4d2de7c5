"""The main function of the compiler's process. It imports torch only once the process is set up for that."""

import math
import os
import pickle
import signal
import tempfile

from alf_async.unroll.process.child_main import STOP_SIGNALS, Parent, redirect_output
from alf_async.unroll.process.exits import set_handler
from alf_async.unroll.realtime.descriptors import Descriptor
from alf_async.unroll.realtime.machine import lower_priority
from alf_async.unroll.realtime.watchdog import IDLE, Activity

LOWEST_PRIORITY = 19
# A build has no time limit, since it may get next to nothing of a core. It ends at once if its trainer dies.
BUILDING = Activity(b"building the update", math.inf, stopping=0)


def run_compiler(work_folder: str, gives_way: bool, parent: Parent) -> None:
    """Finds a pickled BuildJob in `parent.shared`. It sends a Built for each method, or why there is none."""
    if gives_way:
        lower_priority(LOWEST_PRIORITY)
    redirect_output(Descriptor(os.open(os.devnull, os.O_WRONLY)))
    # Nothing here is worth an orderly end, and the process's group holds the C++ compiler too.
    parent.watchdog.shutdown_steps = lambda: [(IDLE, lambda: os.killpg(0, signal.SIGKILL))]
    for number in STOP_SIGNALS:
        set_handler(number, signal.SIG_DFL)
    parent.watchdog.begin(BUILDING)
    # Inductor loads what it finds in its work folders, which by default lie in the shared temporary one.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = tempfile.tempdir = work_folder

    from alf_async.training.compiling.state import NotCompilableError

    try:
        from alf_async.training.compiling.build import build

        parent.send(build(pickle.loads(parent.shared.memory)))
    except NotCompilableError as error:
        parent.send(str(error))
    except (Exception, SystemExit) as error:
        parent.send(f"of this {type(error).__name__}: {' '.join(str(error).split()):.300}")
