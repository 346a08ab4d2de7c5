import logging

import pytest
from internal.training import Signals

from alf_async.tools.sweep.launch import SweepFlags, launch


@pytest.fixture
def sweep(capfd, monkeypatch):
    """Runs a sweep from this process, and returns the exit code and all that it printed."""
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(Signals, "defer_suspension", lambda *_: None)  # it would install handlers for good

    def run(conf, root_dir, **flags):
        code = launch(SweepFlags(str(conf), root_dir=str(root_dir), **flags), Signals())
        printed = capfd.readouterr()
        return code, printed.err + printed.out

    yield run
    logging.captureWarnings(False)
