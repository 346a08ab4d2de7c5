"""From a conf to the settings of a recording."""

from pathlib import Path
from typing import Any

from alf_async.core.errors import ConfError
from alf_async.core.extras import require_extra
from alf_async.recording.settings import Recording
from alf_async.training.core_split import CoreSplit
from alf_async.training.from_conf import RunConf

_MOST_CORES = 1024


def recording_in_training(run_conf: RunConf, root_dir: Path, episodes_done: int) -> Recording | None:
    config = run_conf.trainer
    if not config.record_interval:
        return None
    envs = config.num_unrollers * run_conf.environment.num_parallel_environments
    return recording_for(
        run_conf,
        folder=root_dir.absolute() / "episodes",
        interval=config.record_interval,
        episodes_before=episodes_done // envs,
    )


def recording_for(run_conf: RunConf, **wishes: Any) -> Recording:
    """Call it before this process is confined to the learner's cores, which the writer shares."""
    config = run_conf.trainer
    cores = CoreSplit(config).learner
    if config.unroll_ray_address:  # all that the node has, but for the unroller's
        cores = sorted({*range(_MOST_CORES)} - {*(config.unroll_cores or ())})
    recording = Recording(
        frame_rate=config.record_frame_rate,
        is_real_time=run_conf.is_real_time,
        patience=config.unroll_step_timeout / 4,
        stop_patience=config.unroll_stop_timeout * 0.8,
        cores=cores,
        step_interval=config.unroll_step_interval,
        **wishes,
    )
    try:
        for module in ["av", *["PIL"] * bool(recording.file), *["pygame"] * bool(recording.window_owner)]:
            require_extra("viz", module)
    except ImportError as error:
        raise ConfError(f"Nothing can be recorded or shown. {error}") from None
    return recording
