"""Records episodes, in training and in play."""

from typing import Any

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.imports import require_extra
from alf_async.training.core_split import CoreSplit
from alf_async.training.observer import Observer
from alf_async.training.recording.messages import RecordingSettings
from alf_async.training.recording.wrappers import open_recorded
from alf_async.unroll.spec import UnrollSpec

_MOST_CORES = 1024


class EpisodeRecording(Observer):
    def __init__(self, config: TrainerConfig, **wishes: Any) -> None:
        """`wishes` are fields of RecordingSettings. Make it before the learner is confined to its cores."""
        self._wishes = {"frame_rate": config.record_frame_rate, "cores": CoreSplit(config).learner, **wishes}
        require_extra(
            "viz", "av", *["PIL"] * bool(wishes.get("file")), *["pygame"] * bool(wishes.get("window_owner"))
        )

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        options = spec.options
        if options.ray_address:  # The writer gets all the node's cores but the unroller's.
            self._wishes["cores"] = sorted({*range(_MOST_CORES)} - {*(options.cores or ())})
        recording = RecordingSettings(
            is_real_time=options.is_real_time,
            patience=options.step_timeout / 4,
            stop_patience=options.stop_timeout * 0.8,
            step_interval=options.step_interval,
            **self._wishes,
        )
        return spec.with_env_opener(open_recorded, recording)
