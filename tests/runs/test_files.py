import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout, StorageError
from internal.saved import (
    Checkpoints,
    ExperienceWriter,
    StoredExperience,
    encode,
    read_checkpoint,
    read_summary,
)
from internal.training import is_costly

from alf_async import ConfError

LAYOUT = Layout(spaces.Dict({"größe": spaces.Box(0, 255, (5,), np.uint8)}), spaces.Discrete(2))


def write_episode(root_dir, sizes, budget=10**9):
    """One long episode, flushed in pieces of these sizes."""
    rows = LAYOUT.empty(sum(sizes))
    rows["sequence"], rows["step_type"][1:] = np.arange(len(rows)), 1
    stored = StoredExperience(root_dir)
    before, writer = stored.count_transitions(), ExperienceWriter(stored, LAYOUT, budget)
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        writer.add(rows[end - size : end], before + max(end - size - 1, 0))
        writer.flush()
    writer.close()
    return rows


def test_numpy_reads_the_experience(tmp_path):
    rows = write_episode(tmp_path, [3, 4])
    [path] = (tmp_path / "experience").glob("*.npy")
    loaded = np.load(path)
    assert loaded.tobytes() == rows.tobytes()
    assert loaded["observation/größe"].shape == (7, 5)


@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=8), min_size=1, max_size=3), st.integers(1, 99)
)
def test_the_budget_deletes_the_oldest_and_the_count_stays_true(tmp_path_factory, launches, newest):
    root_dir = tmp_path_factory.mktemp("run")
    written = np.concatenate([write_episode(root_dir, sizes, 15_000)["sequence"] for sizes in launches])
    stored = StoredExperience(root_dir)
    kept = np.concatenate([rows["sequence"] for rows in stored.segments()]).tolist()
    assert kept == written[-len(kept) :].tolist()
    assert (
        np.concatenate([rows["sequence"] for _, rows in stored.newest_segments(newest)]).tolist()
        == kept[-newest:]
    )
    assert sum(path.stat().st_size for path in stored.paths) <= 15_000
    assert stored.count_transitions() == len(written) - len(launches)


@pytest.mark.parametrize("column", ["intervened", "lateness", "env_step_time"])
def test_a_simulators_budget_spares_what_cost_a_person_or_a_plant_time(tmp_path, column):
    writer = ExperienceWriter(StoredExperience(tmp_path), LAYOUT, 15_000, is_costly)
    for number in range(20):
        rows = LAYOUT.empty(20)
        rows["sequence"], rows[column][3] = number, number == 1
        writer.add(rows, 0)
        writer.flush()
    writer.close()
    kept = [rows["sequence"][0] for rows in StoredExperience(tmp_path).segments()]
    assert kept[0] == 1 and kept[1] > 10


def test_a_shortened_or_ruined_segment_costs_only_its_own_rows(tmp_path, caplog):
    for _ in range(3):
        write_episode(tmp_path, [5])
    first, second, _ = StoredExperience(tmp_path).paths
    os.truncate(first, first.stat().st_size - 1)
    second.write_bytes(b"junk")
    assert [len(rows) for rows in StoredExperience(tmp_path).segments()] == [4, 5]
    assert second.name in caplog.text


@pytest.mark.parametrize("text", ["{", "[1]", '{"version": "one", "status": "done"}', "[" * 100_000], ids=len)
def test_a_damaged_summary_counts_as_none_and_a_newer_one_is_refused(tmp_path, text):
    (path := tmp_path / "summary.json").write_text(text)
    assert read_summary(tmp_path) == {}
    path.write_text('{"version": 2, "status": "done"}')
    with pytest.raises(ConfError, match=r"summary\.json has format 2, from a newer alf_async"):
        read_summary(tmp_path)


def test_formats_from_a_newer_version_are_refused(tmp_path):
    write_episode(tmp_path, [2])
    (tmp_path / "experience" / "manifest.json").write_text(json.dumps({"version": 99, "spaces": {}}))
    with pytest.raises(ConfError, match="newer alf_async"):
        StoredExperience(tmp_path)
    (tmp_path / "new.pt").write_bytes(encode({"version": 99}))
    with pytest.raises(ConfError, match="newer alf_async"):
        read_checkpoint(tmp_path / "new.pt")


def save(checkpoints, step, is_best=False):
    checkpoints.save({"weights": torch.full((100,), step)}, step, is_best)
    checkpoints.wait()


def test_checkpoints_rotate_and_the_best_stays(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    for step in range(5):
        save(checkpoints, step, is_best=step == 1)
    assert list(checkpoints.paths()) == [3, 4]
    assert torch.load(checkpoints.folder / "best.pt", weights_only=True)["weights"][0] == 1


@given(st.data())
def test_any_damage_to_a_checkpoint_is_noticed(tmp_path_factory, data):
    whole = bytearray(encode({"weights": torch.arange(100)}))
    place = data.draw(st.integers(0, len(whole) - 1))
    flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    path = tmp_path_factory.mktemp("checkpoint") / "step-1.pt"
    for damaged in (flipped, whole[:place]):
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match="damaged"):
            read_checkpoint(path)


def test_a_damaged_checkpoint_does_not_push_good_ones_out(tmp_path):
    for step in (1, 9):
        save(Checkpoints(tmp_path, keep=2), step)
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.paths()[9].write_bytes(b"")
    assert checkpoints.read_newest()["weights"][0] == 1
    save(checkpoints, 2)
    assert list(checkpoints.paths()) == [2]
    checkpoints.paths()[2].write_bytes(b"")
    with pytest.raises(ConfError, match="Every checkpoint"):
        Checkpoints(tmp_path).read_newest()


def test_what_would_not_load_is_refused_when_it_is_first_saved(tmp_path):
    with pytest.raises(ConfError, match="only tensors and plain Python values"):
        Checkpoints(tmp_path).save({"extra": np.zeros(1)}, 0, False)


def test_a_request_can_be_made_with_standard_input_closed(tmp_path):
    code = """
import os, pathlib, sys
from alf_async.runs.requests import open_requests, requesting

os.close(0)  # so that the lock gets this descriptor
with requesting(folder := pathlib.Path(sys.argv[1]), "stop") as request:
    assert open_requests(folder) == [request]
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert not list(tmp_path.iterdir())
