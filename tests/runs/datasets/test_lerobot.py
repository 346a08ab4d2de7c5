"""fixtures/lerobot_v3 was written by lerobot 0.4.4, from made-up values.

It has three episodes of 4, 3 and 5 frames at 10 Hz, of which the second does not terminate. In frame f of
episode e, the state is (e, f), the action (f / 10, -e / 10, f % 3), the AV1 video has the colour
(40 f, 100 e, 128), and the PNG image the grey 10 e + f.
"""

import json
import shutil
import sys
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
from commands import export_dataset
from folders import FIXTURES
from gymnasium import spaces
from hypothesis import given, settings
from internal.config import TrainerConfig
from internal.core import ArraySpec, Layout, TransitionPairer
from internal.saved import RecordedRun
from runs.recordings import record
from training.learners.streams import LAYOUT, chunked_streams, play, rows_of, whole_transitions
from training.learners.test_learners import OffPolicySpy, build

from alf_async import ConfError, StepType
from alf_async.runs import episodes
from alf_async.runs.datasets import lerobot_episode, lerobot_export, lerobot_reader
from alf_async.runs.datasets.lerobot_reader import RecordedLeRobot

FIXTURE = FIXTURES / "lerobot_v3"
STATE, FRONT = spaces.Box(-9, 9, (2,)), spaces.Box(0, 255, (32, 48, 3), np.uint8)
CAMERAS = spaces.Dict(front=FRONT, wrist=spaces.Box(0, 1, (3, 8, 8)))
HAND = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), gripper=spaces.Discrete(3))
ARM = Layout(spaces.Dict(agent_pos=STATE, pixels=CAMERAS), HAND)
PLAIN = Layout(STATE, spaces.Box(-9, 9, (3,)))
MAP = {"action/arm": "action[:2]", "action/gripper": "action[-1]"}
STEPS = [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (2, 3), (2, 4)]


def rows_in(folder, layout, features=None, **config):
    dataset = RecordedLeRobot(folder, TrainerConfig(prior_data_features=features, **config))
    dataset.require_fit(layout)
    return np.concatenate(list(dataset.chunks()))


def steps_in(folder, layout, features=None, **config):
    rows = rows_in(folder, layout, features, **config)
    plain = Layout(layout.observation_space, layout.action_space)
    return TransitionPairer(plain).transitions(rows[list(plain.dtype.names)].astype(plain.dtype))


def edited(tmp_path, without=(), **info):
    shutil.copytree(FIXTURE, folder := tmp_path / "copy")
    facts = json.loads((folder / "meta/info.json").read_text()) | info
    facts["features"] = {name: each for name, each in facts["features"].items() if name not in without}
    (folder / "meta/info.json").write_text(json.dumps(facts))
    return folder


@pytest.mark.parametrize("chunk_bytes", [1, 10**7])
def test_what_lerobot_wrote_is_read(monkeypatch, chunk_bytes):
    monkeypatch.setattr(lerobot_reader, "CHUNK_BYTES", chunk_bytes)
    steps, (episode, frame) = steps_in(FIXTURE, ARM, MAP, unroll_step_interval=0.1), np.array(STEPS).T
    ends = np.array([step in [(0, 3), (2, 4)] for step in STEPS])
    np.testing.assert_array_equal(steps.observation["agent_pos"], STEPS)
    np.testing.assert_array_equal(steps.next_observation["agent_pos"][:, 1], frame + ~ends)
    np.testing.assert_allclose(steps.action["arm"], np.c_[frame, -episode] / 10)
    np.testing.assert_array_equal(
        [steps.action["gripper"], steps.reward, steps.terminated], [frame % 3, ends, ends]
    )
    cameras = steps.observation["pixels"]
    np.testing.assert_allclose(
        cameras["front"][:, 9, 9], np.c_[40 * frame, 100 * episode, 128 + 0 * frame], atol=6
    )
    np.testing.assert_allclose(cameras["wrist"][:, 2, 7, 7] * 255, 10 * episode + frame, atol=1e-4)


def test_a_function_converts_and_info_is_read_for_a_reward_function():
    layout = Layout(STATE, PLAIN.action_space, {"x": ArraySpec((), np.dtype(float))})
    features = {"observation": lambda frame: -frame["observation.state"], "info/x": "action[0]"}
    rows = rows_in(FIXTURE, layout, features)
    assert rows["observation"][2].tolist() == [0, -2]
    np.testing.assert_allclose(rows["env_info/x"][:3], [np.nan, 0, 0.1])


@pytest.mark.parametrize(
    "source", ["observation.images.wrist", lambda frame: frame["observation.images.wrist"]]
)
def test_bytes_get_the_axes_and_the_range_of_their_space(source):
    layout = Layout(spaces.Box(-1, 1, (3, 8, 8)), PLAIN.action_space)
    images = rows_in(FIXTURE, layout, {"observation": source})["observation"]
    np.testing.assert_allclose(images[:3, 2, 7, 7], np.arange(3) / 127.5 - 1, atol=1e-6)


def test_a_final_reward_wins_over_the_datasets_own():
    assert steps_in(FIXTURE, PLAIN, prior_data_final_reward=7.0).reward.nonzero()[0].tolist() == [3, 6, 11]
    with pytest.raises(ConfError, match="Remove one"):
        rows_in(FIXTURE, PLAIN, {"terminated": "next.done"}, prior_data_final_reward=7.0)


def test_an_action_just_outside_its_bounds_is_clipped():
    assert steps_in(FIXTURE, Layout(STATE, spaces.Box(-1.9, 1.9, (3,)))).action.max() == np.float32(1.9)


def test_a_dataset_without_rewards_needs_to_be_told_them(tmp_path, caplog):
    folder = edited(tmp_path, without=["next.reward", "next.done"])
    with pytest.raises(ConfError, match=r"prior_data_final_reward.*reward_function"):
        steps_in(folder, PLAIN)
    steps = steps_in(folder, PLAIN, prior_data_final_reward=5.0)
    assert (
        np.flatnonzero(steps.reward == 5).tolist() == np.flatnonzero(steps.terminated).tolist() == [3, 6, 11]
    )
    assert steps.reward.sum() == 15 and not caplog.text

    def reward(observation, action, next_observation, info):
        return next_observation[1]

    agent, learner = build(OffPolicySpy, layout=PLAIN, prior_data=str(folder), reward_function=reward)
    next(learner.train(1))
    [batch] = agent.algorithm.seen
    assert batch.reward.equal(batch.observation[:, 1] + 1) and "last step is left out" in caplog.text


@pytest.mark.parametrize(
    ("layout", "features", "words"),
    [
        (ARM, None, r"action/arm: no feature(.|\n)*It has: observation.state \(2,\)"),
        (
            Layout(spaces.Box(0, 1, (3,)), PLAIN.action_space),
            None,
            r"observation: shape \(2,\) .* \(3,\) in the env",
        ),
        (
            ARM,
            MAP | {"observation/pixels/wrist": "observation.images.front"},
            r"\(3, 32, 48\) .* \(3, 8, 8\)",
        ),
        (ARM, MAP | {"action/arm": "action[1:9]", "action/gripper": "action[7]"}, r"gripper: shape \(0,\)"),
        (ARM, MAP | {"action/gripper": "action[0]"}, "episode 0 .* action/gripper does not fit .* 0.1"),
        (ARM, {"action/grip": "action"}, "Did you mean .*action/gripper"),
        (PLAIN, {"reward": "next.rewards"}, "Did you mean .*next.reward"),
        (Layout(STATE, spaces.Box(-0.01, 0.01, (3,))), None, "far outside .* other units"),
        (PLAIN, {"reward": "action"}, r"reward: shape \(3,\)"),
        (PLAIN, {"action": lambda frame: frame["absent"]}, "the function for action raised KeyError"),
        (PLAIN, {"observation": lambda frame: [np.nan, 0]}, "observation is not finite"),
    ],
)
def test_features_that_do_not_fit_are_refused_with_the_difference(layout, features, words):
    with pytest.raises(ConfError, match=words):
        rows_in(FIXTURE, layout, features)


def test_another_rate_or_version_is_refused(tmp_path):
    with pytest.raises(ConfError, match=r"recorded at 10 Hz, and the run steps at 20 Hz"):
        rows_in(FIXTURE, PLAIN, unroll_step_interval=0.05)
    with pytest.raises(ConfError, match=r"format v2\.1.*convert"):
        rows_in(edited(tmp_path, codebase_version="v2.1"), PLAIN)


@pytest.mark.parametrize("pattern", ["meta/info.json", "meta/episodes/*/*", "data/*/*", "videos/*/*/*"])
@pytest.mark.parametrize("kept", [0.5, 0, None])
def test_a_damaged_or_missing_file_is_refused(tmp_path, pattern, kept):
    [path] = (folder := edited(tmp_path)).glob(pattern)
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ConfError, match="cannot be read"):
        rows_in(folder, ARM, MAP)


@settings(max_examples=12)
@given(chunked_streams(max_chunk=20))
def test_every_step_of_several_envs_is_exported_once(tmp_path_factory, chunks):
    folder, starts = tmp_path_factory.mktemp("run"), whole_transitions([s for chunk in chunks for s in chunk])
    export_dataset(record(folder / "run", map(rows_of, chunks)), lerobot_dir=folder / "out", fps=10)
    table = pyarrow.parquet.read_table(folder / "out/data").to_pydict()
    frames = zip(*(table[name] for name in ("observation.state", "action", "next.reward")), strict=True)
    assert sorted(frames) == sorted((step.name, -step.after.name, step.after.reward) for step in starts)
    assert table["index"] == list(range(len(starts))) and sum(table["next.done"]) == len(
        {*table["episode_index"]}
    )
    statistics = json.loads((folder / "out/meta/stats.json").read_text())["action"]
    assert statistics["mean"] + statistics["std"] == pytest.approx(
        [np.mean(table["action"]), np.std(table["action"])]
    )
    steps = steps_in(folder / "out", LAYOUT)
    back = zip(
        steps.observation[:, 0], steps.reward, steps.terminated, steps.next_observation[:, 0], strict=True
    )
    assert sorted(back) == sorted(
        (step.name, step.after.reward, not step.after.discount, step.after.name) for step in starts
    )


def test_an_export_of_cameras_and_mixed_actions_comes_back_without_a_map(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_DATA_FILE_MB", 1e-6)
    monkeypatch.setattr(lerobot_export, "_FILES_A_CHUNK", 2)
    monkeypatch.setattr(lerobot_episode, "CHUNK_BYTES", 12_000)  # two of an episode's three frames
    more = {
        "odd": spaces.Box(0, 255, (3, 9, 11), np.uint8),
        "environment_state": STATE,
        "depth": spaces.Box(0, 9, (32, 32)),
        "gear": spaces.Discrete(4),
    }
    layout = Layout(spaces.Dict({**ARM.observation_space, **more}), HAND)
    rows, count = layout.empty(12), np.arange(12)
    rows["sequence"], rows["step_type"], rows["discount"] = count, [0, 1, 1, 2] * 3, [1, 1, 1, 0] * 3
    for index, name in enumerate(
        name for name in rows.dtype.names if name.startswith(("observation/", "prev_"))
    ):
        rows[name].T[...] = (count + index) % 2 * (60 if rows.dtype[name].base == np.uint8 else 1)
    export_dataset(
        record(tmp_path / "run", [rows], layout), lerobot_dir=tmp_path / "out", task="Pick.", fps=29.97
    )
    back = rows_in(tmp_path / "out", layout)
    for name in rows.dtype.names:
        if name.startswith(("observation/", "prev_action")):
            kept = name.startswith("observation") | (rows["step_type"] != StepType.FIRST)
            np.testing.assert_allclose(back[name][kept], rows[name][kept], atol=3 * (rows[name].max() > 9))
    written, theirs = (
        pyarrow.parquet.read_schema(each / "meta/episodes/chunk-000/file-000.parquet").names
        for each in (tmp_path / "out", FIXTURE)
    )
    assert {name for name in theirs if "wrist" not in name} <= {*written}


@pytest.mark.parametrize("kind", ["lerobot", "minari"])
@pytest.mark.parametrize("length", [4, 10**6], ids=["short", "endless"])
def test_the_memory_of_an_export_does_not_grow_with_the_run(tmp_path, monkeypatch, kind, length):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for module in (episodes, lerobot_episode, lerobot_export):
        monkeypatch.setattr(module, "CHUNK_BYTES", 500_000)
    monkeypatch.setattr(lerobot_export, "_TABLES_IN_MEMORY", 2)
    layout, peaks = Layout(spaces.Box(0, 9, (128, 128)), PLAIN.action_space), []
    for count in (8, 16, 128):  # the first one imports, which is slow to trace
        rows = layout.empty(count)
        rows["sequence"], rows["discount"] = np.arange(count), 1
        rows["step_type"] = np.arange(count) % length > 0
        run = record(tmp_path / f"run{count}", [rows], layout)
        if count > 8:
            tracemalloc.start()
        if kind == "minari":
            export_dataset(run, dataset_id=f"of{count}-v0")
        else:
            export_dataset(run, lerobot_dir=tmp_path / f"out{count}", fps=10)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < rows.nbytes / 8


def test_a_missing_rate_is_told_before_the_run_is_read_and_after_a_wrong_folder(tmp_path, monkeypatch):
    monkeypatch.delattr(RecordedRun, "episodes")
    run = record(tmp_path / "run", [rows_of(play([(0, "step")] * 5))])
    for folder, words in [(run, "give --fps"), (tmp_path, "holds no experience")]:
        with pytest.raises(ConfError, match=words):
            export_dataset(folder, lerobot_dir=tmp_path / "out")


def test_the_command_exports_and_refuses(runs):
    run = record(runs.folder / "run", [rows_of(play([(0, "step")] * 5))])
    command = [sys.executable, "-m", "alf_async.export", f"--root_dir={run}", "--lerobot_dir=out"]
    assert "give --fps" in runs.start(command).finish(2).output
    assert not (runs.folder / "out").exists()
    (run / "summary.json").write_text('{"version": 1, "rate_asked": 49.9999}')
    assert "1 episodes (1 cut short) with 4 steps" in runs.start(command).finish().output
    assert json.loads((runs.folder / "out/meta/info.json").read_text())["fps"] == 50
    assert "exists" in runs.start(command).finish(2).output
