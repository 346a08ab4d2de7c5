"""A conf with two observers of its own: one logs to a CSV file, and one stops the run at a target.

python -m alf_async.train --conf examples/unattended.py --root_dir runs/swing
"""

import csv

import alf_async as alf


class CsvLog(alf.Observer):
    """A line for each episode. Calls to a service such as Weights & Biases would go in the same places."""

    def on_start(self):
        self._file = (self.run.folder.path / "episodes.csv").open("a", newline="", buffering=1)

    def on_rows(self, rows):
        ends = rows[rows["step_type"] == alf.StepType.LAST]
        csv.writer(self._file).writerows(ends[["time", "episode_length", "episode_return"]].tolist())

    def on_end(self, ending):
        self._file.close()


@alf.configurable
class StopAtReturn(alf.Observer):
    def __init__(self, target: float = -300.0):
        self._target = target

    def on_status(self, figures):
        if figures["mean_return"] is not None and figures["mean_return"] >= self._target:
            self.run.control.stop()


alf.import_config("xqc_pendulum")
alf.config("TrainerConfig", num_env_steps=20_000, observers=[CsvLog, StopAtReturn])
