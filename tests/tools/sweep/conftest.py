import logging

import pytest
from commands import command_line
from internal.training import Signals


@pytest.fixture
def sweep(capfd, monkeypatch):
    """Runs a sweep from this process, and returns the exit code and all that it printed."""
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(Signals, "defer_suspension", lambda *_: None)  # it would install handlers for good

    def run(conf, root_dir, **flags):
        with command_line("sweep", conf=conf, root_dir=root_dir, **flags) as main:
            code = main(Signals())
        printed = capfd.readouterr()
        return code, printed.err + printed.out

    yield run
    logging.captureWarnings(False)
