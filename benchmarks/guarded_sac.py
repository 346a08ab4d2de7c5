"""timed_sac.gin with an emergency_stop, which notes its time beside the env's log."""

import os
from functools import partial

from probes import note_emergency_stop

import alf_async as alf

alf.import_config("timed_sac.gin")
alf.config("create_environment", emergency_stop=partial(note_emergency_stop, os.environ["SOAK_LOG"]))
