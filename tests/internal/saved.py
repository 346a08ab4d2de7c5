"""The ways in which a run's folder is written and opened."""

# ruff: noqa: F401
from alf_async.runs.checkpoints import Checkpoints, encode, encode_spaces, read_checkpoint
from alf_async.runs.counters import Counters
from alf_async.runs.episodes import IDLE, RecordedRun, with_idle
from alf_async.runs.events import EventFile, event_paths
from alf_async.runs.experience import ExperienceWriter, StoredExperience
from alf_async.runs.folder import read_summary
from alf_async.runs.requests import Inbox, open_requests, requesting
from alf_async.runs.trust import Trust, text_without_code
from alf_async.tools.play.contestants import RandomPlayer
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.agent.own_parts import own_parts
from alf_async.training.agent.saved_policy import TrainedBase
from alf_async.training.agent.transfer import Transfer
from alf_async.training.run_state import RunState
from alf_async.training.session import sole_use_of


def open_run(root_dir, checkpoint=None, overrides=(), **options):
    """Opens a run as the commands `play` and `export` do."""
    return TrainedRun(root_dir, checkpoint, overrides, **options)


def newest_checkpoint(root_dir):
    return Checkpoints(root_dir).read_newest()
