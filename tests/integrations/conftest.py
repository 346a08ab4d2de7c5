import pytest
from unrollers import tick_in_this_process


@pytest.fixture
def learn(monkeypatch):
    """Is learn_in_real_time with the ticks in this process, so that it is known which weights act."""
    from alf_async.integrations import sb3

    monkeypatch.setattr(sb3, "start_async", tick_in_this_process)
    return lambda *args, **keywords: sb3.learn_in_real_time(*args, **{"step_interval": 0, **keywords})
