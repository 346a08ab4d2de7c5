import itertools
import json
import subprocess
import sys
import tracemalloc

import minari
import numpy as np
import pytest
from commands import export_dataset
from gymnasium import spaces
from hypothesis import given, settings
from internal.core import (
    ArraySpec,
    Layout,
    PlantDescription,
    StorageError,
    decode_space,
    describe_spaces,
    encode_space,
    leaves_with_paths,
    path_name,
    pick,
    space_nest,
)
from internal.saved import RecordedRun
from runs.recordings import record
from training.learners.streams import chunked_streams, play, rows_of, whole_transitions

from alf_async import ConfError, StepType
from alf_async.runs.datasets.minari import RecordedMinari, as_minari_stores

CAMERA = spaces.Box(0, 255, (64, 64, 3), np.uint8)
NESTED = spaces.Dict(
    [
        ("wrist", CAMERA),
        ("arm", spaces.Tuple([spaces.Box(np.float32([-np.inf, 0.1]), np.inf), spaces.Discrete(3, start=-1)])),
        (
            "keys",
            spaces.Dict(held=spaces.MultiBinary((2, 2)), dial=spaces.MultiDiscrete([2, 5], start=[1, 0])),
        ),
    ]
)
IDS = (f"tests/data-v{number}" for number in itertools.count())


@pytest.fixture(autouse=True, scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder := tmp_path_factory.mktemp("datasets")))
        yield folder


def exported(run, **options):
    export_dataset(run, dataset_id=(dataset_id := next(IDS)), **options)
    return minari.load_dataset(dataset_id)


def one_episode(layout, length):
    rows = layout.empty(length)
    rows["sequence"], rows["step_type"][1:], rows["discount"] = np.arange(length), StepType.MID, 1
    return rows


@settings(max_examples=12)
@given(chunked_streams(max_chunk=20))
def test_each_unbroken_stretch_of_steps_becomes_an_episode(tmp_path_factory, chunks):
    starts = whole_transitions([step for chunk in chunks for step in chunk])
    stretches = {}
    for first in (step for step in starts if step.before not in starts):
        stretches[first.name] = stretch = [first]
        while stretch[-1] in starts:
            stretch.append(stretch[-1].after)
    if not starts:
        return
    dataset = exported(record(tmp_path_factory.mktemp("run"), map(rows_of, chunks)))
    assert (dataset.total_episodes, dataset.total_steps) == (len(stretches), len(starts))
    for episode, metadata in zip(
        dataset, dataset.storage.get_episode_metadata(range(len(dataset))), strict=True
    ):
        first, *steps = stretches.pop(episode.observations[0, 0])
        assert episode.observations[1:, 0].tolist() == [step.name for step in steps]
        assert episode.actions[:, 0].tolist() == [-step.name for step in steps]
        assert episode.rewards.tolist() == [step.reward for step in steps]
        going_on, terminated = [False] * (len(steps) - 1), steps[-1].discount == 0
        assert episode.terminations.tolist() == [*going_on, terminated]
        assert episode.truncations.tolist() == [*going_on, not terminated]
        assert (metadata["total_steps"], metadata["rewards_sum"]) == (len(steps), episode.rewards.sum())
        assert metadata["whole"] == (
            (first.step_type, steps[-1].step_type) == (StepType.FIRST, StepType.LAST)
        )


@pytest.mark.parametrize(
    "space",
    [
        NESTED,
        spaces.Box(-np.inf, np.inf, (), np.float64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(np.array([0, -(2**62) - 1]), 2**62 + 1, dtype=np.int64),
        spaces.Discrete(4, dtype=np.int32),
        spaces.MultiBinary(3),
    ],
)
def test_spaces_come_back_from_strict_json(space):
    decoded = decode_space(json.loads(json.dumps(encode_space(space), allow_nan=False)))
    assert decoded == space
    assert list(describe_spaces(decoded, decoded).items()) == list(describe_spaces(space, space).items())


def test_nested_spaces_and_images_come_back_exactly(tmp_path):
    actions = spaces.Dict(grip=spaces.Discrete(2, start=1, dtype=np.int32), move=spaces.Box(-1, 1, (2,)))
    layout = Layout(NESTED, actions, {"heat": ArraySpec((), np.dtype(float))})
    rows, columns = one_episode(layout, 6), []
    for group, space, first in [("observation", NESTED, 0), ("prev_action", actions, 1)]:
        space.seed(0)
        for path, leaf in leaves_with_paths(space_nest(space)):
            columns.append(path_name(group, path))
            rows[columns[-1]][first:] = [leaf.sample() for _ in rows[first:]]
    rows["env_info/heat"], rows["intervened"][2] = np.arange(6), True
    dataset = exported(record(tmp_path, [rows[:1], rows[1:4], rows[4:]], layout))

    assert dataset.observation_space == NESTED
    for path, _ in leaves_with_paths(space_nest(NESTED)):
        np.testing.assert_array_equal(
            pick(dataset[0].observations, path), rows[path_name("observation", path)]
        )
    assert dataset[0].infos["env_info"]["heat"].tolist() == list(range(6))
    assert dataset[0].infos["intervened"].tolist() == rows["intervened"].tolist()
    recording = RecordedMinari(dataset.storage.data_path)
    assert recording.plant.misfits(as_minari_stores(PlantDescription.of(layout))) == []
    (read,) = recording.chunks()
    for column in columns:
        np.testing.assert_array_equal(read[column], rows[column])


def test_an_episode_need_not_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("alf_async.runs.episodes.CHUNK_BYTES", 500_000)
    layout = Layout(CAMERA, spaces.Discrete(2))
    run = record(tmp_path, [rows := one_episode(layout, 1500)], layout)
    tracemalloc.start()
    dataset = exported(run)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < rows.nbytes / 4
    assert (dataset.total_episodes, dataset.total_steps) == (1, 1499)


@pytest.fixture
def scored_run(tmp_path):
    """Whole episodes that return -3, -1, -4 and -2, and then one that was cut at 0."""
    rows = rows_of(play([(0, event) for event in ["step", "truncate"] * 4 + ["step", "step"]]))
    rows["reward"][1::2] = -3, -1, -4, -2, 0
    return record(tmp_path / "run", [rows])


@pytest.mark.parametrize(
    ("options", "returns"),
    [
        ({}, [-3, -1, -4, -2, 0]),
        ({"best": 2}, [-1, -2]),
        ({"last": 2}, [-4, -2]),
        ({"last": 2, "best": 1}, [-2]),
        ({"best": 9}, [-3, -1, -4, -2]),
    ],
)
def test_best_and_last_choose_among_whole_episodes(scored_run, options, returns):
    assert [episode.rewards.sum() for episode in exported(scored_run, **options)] == returns


def test_rows_that_come_after_a_run_was_opened_are_left_out(scored_run):
    run = RecordedRun(scored_run)
    record(scored_run, [rows_of(play([(0, "step")] * 3))])
    assert sum(map(len, run.chunks())) == run.row_count == 10


def test_what_cannot_be_exported_is_refused(tmp_path, scored_run):
    slashed = Layout(spaces.Dict({"arm/q": spaces.Discrete(2)}), spaces.Discrete(2))
    whole = one_episode(slashed, 3)
    whole["step_type"][-1] = StepType.LAST
    export_dataset(scored_run, dataset_id="taken-v0")
    for run, dataset_id, words in [
        (scored_run, "taken-v0", "exists"),
        (scored_run, "no_version", "not a Minari id"),
        (scored_run, "../outside-v0", "not a Minari id"),
        (tmp_path, "new-v0", "holds no experience"),
        (record(tmp_path / "cut", [rows_of(play([(0, "step")] * 3))]), "new-v0", "no whole episode"),
        (record(tmp_path / "keys", [whole], slashed), "new-v0", "the key 'arm/q'"),
    ]:
        with pytest.raises(ConfError, match=words):
            export_dataset(run, dataset_id=dataset_id, best=1)


def test_a_failed_export_leaves_nothing(scored_run, datasets, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("minari.dataset._storages.hdf5_storage.HDF5Storage.update_episodes", fail)
    with pytest.raises(StorageError, match="No space left"):
        export_dataset(scored_run, dataset_id="failed/data-v0")
    assert not list((datasets / "failed").iterdir())


def test_the_command_writes_a_dataset_that_minari_lists(scored_run):
    command = [
        sys.executable,
        "-m",
        "alf_async.export",
        f"--root_dir={scored_run}",
        "--dataset_id=my/best-v0",
    ]
    refused = subprocess.run([*command, "--best=0"], capture_output=True, text=True)
    assert (refused.returncode, "positive" in refused.stderr) == (2, True)
    done = subprocess.run([*command, "--best=2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 episodes (0 cut short) with 2 steps and a mean return of -1.5" in done.stdout
    assert minari.list_local_datasets()["my/best-v0"]["total_episodes"] == 2
