"""Recording with a real writer process, around envs that the test steps."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from fake_policies import Constant
from fakes import Plant, is_running, wait_until
from films import Screen, ages, decode, read_episode
from folders import FIXTURES
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from internal.core import StorageError
from unrollers import SyncUnroller

from alf_async import ConfError
from alf_async.training.recording.messages import RecordingSettings
from alf_async.training.recording.wrappers import open_recorded

FIXTURE = FIXTURES / "episode_000002_return_6"
CORES = psutil.Process().cpu_affinity()[:1]


def settings(**changes):
    plain = {"frame_rate": 25, "is_real_time": False, "patience": 60, "stop_patience": 60, "cores": CORES}
    return RecordingSettings(**plain | changes)


def drive(env, steps):
    env.reset()
    for step in range(1, steps + 1):
        env.step(np.array([step], np.float32))


def writer_of(env):
    return psutil.Process(env._recorder._writer.pid)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.cold
def test_every_nth_episode_is_kept_and_a_later_launch_counts_on(tmp_path):
    recording = settings(folder=tmp_path, interval=3)
    env = open_recorded(recording, partial(Screen, episode=4))
    assert type(open_recorded(recording, Screen)) is Screen  # one env to a folder
    assert not any("libtorch" in part.path for part in writer_of(env).memory_maps())
    for steps in (4, 4, 4, 4, 4, 2):
        drive(env, steps)
    env.close()
    env = open_recorded(settings(folder=tmp_path, frame_rate=5), partial(Screen, episode=7, terminates=True))
    drive(env, 7)
    env.close()

    kept = ["000001_return_10", "000003_return_10", "000006_return_3_cut", "000007_return_28"]
    assert names(tmp_path) == [f"episode_{name}" for name in kept]
    facts, steps = read_episode(folder := tmp_path / f"episode_{kept[1]}")
    counts = {"episode": 3, "return": 10, "length": 4, "frames": 5, "dropped_frames": 0}
    assert facts == {"version": 1, "ending": "truncated", **counts}
    assert steps["action"][:, 0].tolist() == steps["reward"].tolist() == [1, 2, 3, 4]
    times, frames = decode(folder / "video.mp4")
    assert ages(frames) == [0, 1, 2, 3, 4]
    assert times == pytest.approx([0, *steps["time"]]) == [0, 0.1, 0.2, 0.3, 0.4]
    assert frames[:, :, -8:].mean(axis=(0, 1, 2)) == pytest.approx([255, 0, 0], abs=6)
    assert ages(decode(tmp_path / f"episode_{kept[3]}/video.mp4")[1]) == [0, 2, 4, 6, 7]
    assert read_episode(tmp_path / f"episode_{kept[3]}")[0]["ending"] == "terminated"


def test_recording_holds_back_neither_an_early_action_nor_a_stop(tmp_path, log):
    class Early(Screen):
        def act_now(self, action):
            self._note("act_now", action[0])

    env = partial(open_recorded, settings(folder=tmp_path / "episodes"), partial(Early, log.path))
    with SyncUnroller(env, Constant, max_env_steps=1, safe_action=-7) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(1)
    calls = [(event, value) for event, *_, value in log.entries() if event in ("act_now", "step")]
    assert calls == [("act_now", 1), ("step", 1), ("act_now", -7)]
    log.assert_stopped_safely()


def test_a_real_time_env_drops_frames_for_a_frozen_writer_but_no_step(tmp_path, caplog):
    class Huge(Screen):
        size = (1800, 3000)  # three fit the queue

        def render(self):
            return np.zeros((*self.size, 3), np.uint8)

    recording = settings(folder=tmp_path, is_real_time=True, frame_rate=1e9, patience=1e6, step_interval=60)
    env = open_recorded(recording, partial(Huge, episode=30))
    writer = writer_of(env)
    wait_until(lambda: writer.nice() > os.nice(0) and writer.cpu_affinity() == CORES, "it gives way")
    writer.suspend()
    drive(env, 30)
    writer.resume()
    env.close()
    facts, steps = read_episode(tmp_path / "episode_000001_return_465.0")
    assert (facts["frames"], facts["dropped_frames"]) == (3, 28)
    assert steps["action"][:, 0].tolist() == list(range(1, 31))
    assert "lacks 28 frames" in caplog.text and "env.render()" not in caplog.text


def test_a_render_that_does_not_fit_in_a_tick_is_named_once(tmp_path, caplog):
    recording = settings(folder=tmp_path, is_real_time=True, frame_rate=1e9, step_interval=1e-9)
    env = open_recorded(recording, partial(Screen, episode=2))
    drive(env, 2)
    drive(env, 2)
    env.close()
    assert caplog.text.count("env.render() takes at least") == 1


def test_control_goes_on_without_a_killed_writer(tmp_path, log, caplog):
    env = open_recorded(settings(folder=tmp_path / "episodes"), partial(Screen, log.path))
    os.kill(pid := writer_of(env).pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid), "it dies")
    wait_until(lambda: drive(env, 10) or caplog.text, "that is noticed")
    before = len(log.actions())
    drive(env, 10)
    env.close()
    assert len(log.actions()) == before + 10 and log.events()[-1] == "close"
    assert caplog.text.count("Recording has stopped") == 1 and "SIGKILL" in caplog.text


@pytest.mark.system
def test_a_required_video_is_finished_however_slow_its_writer(tmp_path):
    class Large(Screen):
        def render(self):
            return self.np_random.integers(256, size=(400, 400, 3), dtype=np.uint8)

    recording = settings(
        folder=tmp_path, is_required=True, is_real_time=True, frame_rate=1e9, stop_patience=1
    )
    env = open_recorded(recording, partial(Large, episode=100))
    (writer := writer_of(env)).suspend()
    drive(env, 100)
    env.close()
    with ThreadPoolExecutor(1) as thread:
        finishing = thread.submit(env.finish_recording)
        for _ in range(15):  # it gets a tenth of a core, for longer than the patience
            writer.resume()
            time.sleep(0.02)
            writer.suspend()
            time.sleep(0.1)
        writer.resume()
        finishing.result()
    assert read_episode(next(tmp_path.iterdir()))[0]["frames"] == 101


def test_a_full_disk_is_raised_only_once_the_env_is_closed(tmp_path, log):
    (file := tmp_path / "clip.gif").symlink_to("/dev/full")
    env = open_recorded(settings(file=file, is_required=True), partial(Screen, log.path))
    drive(env, 10)
    drive(env, 10)
    env.close()
    with pytest.raises(StorageError, match="the disk is full"):
        env.finish_recording()
    assert len(log.actions()) == 20 and log.events()[-1] == "close"


def test_a_killed_env_leaves_its_episode_whole(runs, tmp_path):
    script = f"""
import os, pathlib, films
from alf_async.training.recording.messages import RecordingSettings
from alf_async.training.recording.wrappers import open_recorded
if __name__ == "__main__":
    folder = pathlib.Path({str(tmp_path / "e")!r})
    env = open_recorded(RecordingSettings(25, False, 60, 60, [0], folder), films.Screen)
    env.reset()
    for _ in range(5):
        env.step([2.0])
    os.kill(os.getpid(), 9)
"""
    runs.script(script).finish(-9)
    wait_until((folder := tmp_path / "e/episode_000001_return_10_cut").exists, "the writer finishes")
    assert ages(decode(folder / "video.mp4")[1]) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_first_env_of_a_vector_env_is_recorded(tmp_path, mode):
    makers = [partial(Screen, episode=3), partial(Screen, episode=2)]
    recording = settings(folder=tmp_path, most_episodes=2)
    env = open_recorded(recording, partial(SyncVectorEnv, makers, autoreset_mode=mode))
    assert isinstance(env, VectorEnv)
    env.reset()
    for _ in range(9):
        *_, ended, _ = env.step(np.array([[1], [5]], np.float32))
        if mode == AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})
    env.close()
    assert names(tmp_path) == ["episode_000001_return_3", "episode_000002_return_3"]
    shown = [0, 1, 2] if mode == AutoresetMode.SAME_STEP else [0, 1, 2, 3]
    assert ages(decode(tmp_path / "episode_000002_return_3/video.mp4")[1]) == shown


@pytest.mark.parametrize(
    "takeover", [{"intervene_action": [-9.0]}, {"is_intervention": True, "teleop_action": [-9.0]}]
)
def test_an_env_without_a_picture_gives_steps_but_no_clip(tmp_path, log, caplog, takeover):
    class Helped(Plant):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, takeover if self._age == 2 else {}

    env = open_recorded(settings(folder=tmp_path / "episodes"), partial(Helped, episode=3))
    drive(env, 3)
    env.close()
    assert names(folder := tmp_path / "episodes/episode_000001_return_6") == ["episode.json", "steps.npy"]
    assert np.load(folder / "steps.npy")["action"][:, 0].tolist() == [1, -9, 3]
    assert "recorded without video" in caplog.text

    with pytest.raises(ConfError, match="gives no picture"):
        open_recorded(settings(file=tmp_path / "a.mp4", is_required=True), partial(Plant, log.path))
    assert log.events() == ["open", "safe_stop", "close"]


def test_a_bad_place_is_refused_before_the_env_opens_or_else_warned_of(tmp_path, log, caplog):
    (taken := tmp_path / "taken").touch()
    for place in [{"folder": taken}, {"file": taken / "a.mp4"}]:
        with pytest.raises(ConfError, match=r"Cannot (use|write) .*taken"):
            open_recorded(settings(**place, is_required=True), partial(Screen, log.path))
    assert log.events() == []
    assert type(open_recorded(settings(folder=taken), Screen)) is Screen
    assert "Going on without recording" in caplog.text


def test_format_1_opens():
    facts, steps = read_episode(FIXTURE)
    assert (facts["return"], steps["action"].tolist()) == (6, [[1], [2], [3]])
    assert ages(decode(FIXTURE / "video.mp4")[1]) == [0, 1, 2, 3]
