"""The parts of the report and of the sweep that tests of other packages judge a run with."""

# ruff: noqa: F401
from alf_async.tools.report.run import ReportedRun
from alf_async.tools.report.verdict import judge
from alf_async.tools.sweep.display import score_of
