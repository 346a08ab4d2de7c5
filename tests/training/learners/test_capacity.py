import pytest
from internal.config import TrainerConfig

from alf_async import ConfError
from alf_async.training.learners import replay


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(replay, "available_memory", lambda: 10**9)

    def choose(row_bytes, sources=1, **settings):
        return replay.choose_capacity(TrainerConfig(**settings), sources, row_bytes, 1_000_000, least=10)

    return choose


@pytest.mark.parametrize(
    ("row_bytes", "rows"), [(100, 1_000_000), (1000, 500_000), (7000, 100_000), (100_000, 8000)]
)
def test_the_default_gives_way_to_memory(choose, row_bytes, rows):
    assert choose(row_bytes, sources=4) == rows


def test_an_explicit_length_is_per_env(choose):
    assert choose(100, sources=4, replay_buffer_length=50) == 200


def test_a_length_that_cannot_fit_is_refused_with_its_bytes(choose):
    with pytest.raises(ConfError, match=r"4,000,000,000 bytes.*replay_buffer_length to 500000 or less"):
        choose(1000, sources=2, replay_buffer_length=2_000_000)


def test_only_what_the_run_can_fill_counts(choose):
    rows = choose(1000, replay_buffer_length=10**12, num_env_steps=5000)
    assert 10_000 <= rows < 11_000  # episodes of one step make two rows each


def test_a_length_too_short_to_learn_from_is_refused(choose):
    with pytest.raises(ConfError, match="Set it to 4 or more"):
        choose(100, sources=3, replay_buffer_length=3)


def test_rows_too_large_for_any_replay_are_refused(choose):
    with pytest.raises(ConfError, match="smaller observations"):
        choose(10**9)
