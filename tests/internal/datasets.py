"""The exports of a run's experience, which need the extras `minari` and `lerobot`."""

# ruff: noqa: F401
from alf_async.runs.datasets.lerobot_export import export_to_lerobot
from alf_async.runs.datasets.minari import export_run
