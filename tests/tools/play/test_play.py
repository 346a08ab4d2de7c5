"""The commands, on a run whose folder has moved, and whose conf and prior data are gone."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from commands import Runs
from fakes import Plant, PlantLog
from films import ages, decode, read_episode
from internal.saved import open_run, sole_use_of
from run_files import checkpoint_paths, held

from alf_async import ConfError

pytestmark = pytest.mark.system

CONF = """
import alf_async as alf
from alf_async.algorithms import SacAlgorithm
from alf_async.transformers import ObservationNormalizer
from films import Screen
from gymnasium import spaces

class Rig(Screen):
    action_space = spaces.Box(-2, 3, (1,))

alf.config("create_environment", env_factory=Rig, env_kwargs={"episode": 8}, num_parallel_environments=2)
alf.config("SacAlgorithm", actor_hidden_sizes=(8,), critic_hidden_sizes=(8,))
alf.config(
    "TrainerConfig", algorithm_ctor=SacAlgorithm, data_transformer_ctor=ObservationNormalizer,
    unroll_step_interval=0.01, num_env_steps=80, initial_collect_steps=20, mini_batch_size=4, random_seed=1,
    record_interval=2, record_frame_rate=1000,
)
"""
GONE = [
    "TrainerConfig.prior_data='gone'",
    "TrainerConfig.device='cuda:7'",
    "TrainerConfig.unroll_cores=[999]",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    runs = Runs(folder := tmp_path_factory.mktemp("trained"))
    (conf := folder / "rig.py").write_text(CONF)
    runs.command(f"--conf={conf}", f"--root_dir={runs.root_dir}").finish()
    conf.unlink()
    return runs.root_dir.rename(folder / "moved")


def play(runs, root, *flags, **env):
    log = runs.folder / "played.log"
    overrides = [f"create_environment.env_kwargs={ {'log': str(log), 'episode': 8, **env} }", *GONE]
    flags = [f"--root_dir={root}", *(f"--conf_param={each}" for each in overrides), *flags]
    run = runs.start([sys.executable, "-m", "alf_async.play", *flags])
    run.log = PlantLog(log)
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def printed_returns(run):
    return [float(each) for each in re.findall(r"Episode \d+: return (\S+) in 8 steps", run.output)]


@pytest.fixture(scope="module")
def played(root, tmp_path_factory):
    runs, before = Runs(tmp_path_factory.mktemp("played")), contents(root)
    flags = [
        "--num_episodes=3",
        "--checkpoint_step=best",
        "--window",
        "--record_file=a.mp4",
        "--record_dir=e",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDL_VIDEODRIVER", "dummy")
        run = play(runs, root, *flags).finish()
    assert contents(root) == before
    return run, runs.folder


def test_training_recorded_one_envs_episodes_as_its_experience_has_them(root):
    rows = np.load(min(root.glob("experience/*.npy")))
    rows = rows[(rows["source"] == 0) & (rows["step_type"] != 0)].reshape(5, 8)
    recorded = [read_episode(folder) for folder in sorted(root.glob("episodes/*"))]
    assert [facts["episode"] for facts, _ in recorded] == [1, 2, 4]
    for facts, steps in recorded:
        episode = rows[facts["episode"] - 1]
        assert facts["return"] == episode["episode_return"][-1]
        assert steps["action"].tolist() == episode["prev_action"].tolist()
    assert ages(decode(min(root.glob("episodes/*/video.mp4")))[1])[-1] == 8


def test_of_many_env_processes_one_is_recorded_and_a_resume_counts_on(runs):
    lines = [
        "create_environment.env_name = 'films:Screen-v0'",
        "create_environment.num_parallel_environments = 2",
        "create_environment.env_processes = True",
    ]
    found = []
    for steps in (100, 200):
        settings = {"num_unrollers": 2, "num_env_steps": steps, "record_frame_rate": 1000}
        runs.train(*lines, env={"episode": 5}, record_interval=1, **settings).finish()
        found.append(sorted(runs.root_dir.glob("episodes/*")))
    assert found[1][:5] == found[0]
    assert [read_episode(folder)[0]["episode"] for folder in found[1]] == list(range(1, 11))
    assert all(ages(decode(folder / "video.mp4")[1])[-1] == 5 for folder in found[1])


def test_it_plays_exactly_its_episodes_at_the_trained_rate_and_stops_safely(played):
    run, _ = played
    calls = [event for event in run.log.events() if event != "render"]
    assert calls == ["open", *(["reset"] + ["step"] * 8) * 3, "safe_stop", "close"]
    run.log.assert_no_process_left()
    returns = run.log.actions().reshape(3, 8).sum(1)
    assert printed_returns(run) == pytest.approx(returns, rel=1e-4)
    assert float(re.search(r"Mean return (\S+) over 3", run.output)[1]) == pytest.approx(returns.mean(), 1e-4)
    assert "greedy, 100 Hz" in run.output
    assert np.ptp(run.log.times()) > 0.15  # running free, it takes a few milliseconds


def test_the_video_holds_all_episodes_and_each_has_its_folder(played):
    run, folder = played
    times, frames = decode(folder / "a.mp4")
    episodes = sorted(folder.glob("e/*"))
    assert ages(frames) == [age for episode in episodes for age in ages(decode(episode / "video.mp4")[1])]
    assert ages(frames).count(8) == 3 and (np.diff(times) > 0).all()
    assert [float(each.name.split("_")[-1]) for each in episodes] == pytest.approx(printed_returns(run), 0.01)


def test_the_export_command_gives_the_actions_that_were_played(root, played, runs):
    flags = [f"--root_dir={root}", "--policy_file=out/best.pt2", "--checkpoint_step=best"]
    run = runs.start([sys.executable, "-m", "alf_async.export", *flags]).finish()
    exec(textwrap.dedent(run.output.partition("To act with it:\n")[2]), printed := {"torch": torch})
    program = printed["program"]
    policy, state, env = program.module(), program.example_inputs[0][1], Plant()
    # The env's seed, as the unroller derives it.
    seed = int(np.random.SeedSequence(1, spawn_key=(0, 0)).generate_state(2)[1] >> 1)
    observation, _ = env.reset(seed=seed)
    for expected in played[0].log.actions()[:8]:
        action, state = policy(torch.as_tensor(observation), state)
        assert action.item() == pytest.approx(expected, abs=1e-5)
        observation, *_ = env.step(action.numpy())


def test_ctrl_z_pauses_and_ctrl_c_stops_with_a_playable_clip(root, played, runs):
    run = play(runs, root, "--sample", "--rate=200", "--record_file=a.gif", episode=10**6).wait_for_steps(10)
    assert "Another trainer" in runs.command("--conf=sac_pendulum", f"--root_dir={root}").finish(2).output
    run.signal(signal.SIGTSTP).wait_for(lambda: "Suspended" in run.output, "the pause")
    assert run.log.events()[-1] == "safe_stop"
    run.wait_for(lambda: run.signal(signal.SIGCONT).log.events().count("reset") == 2, "a new episode")
    run.wait_for_steps(run.steps + 3).signal(signal.SIGINT).finish(130)
    run.log.assert_stopped_safely()
    assert "sampling, 200 Hz" in run.output and run.output.count("Cut short") == 2
    assert abs(run.log.actions()[:8] - played[0].log.actions()[:8]).max() > 0.05
    assert len(decode(runs.folder / "a.gif")[1]) > 2


def test_a_failing_env_is_stopped_and_the_episodes_before_are_reported(root, runs):
    run = play(runs, root, "--rate=0", fault="raise@12").finish(1)
    run.log.assert_stopped_safely()
    assert len(printed_returns(run)) == 1 and "the gripper is too hot" in run.output


def test_it_plays_and_records_on_a_ray_node(root, played, offline, runs):
    pytest.importorskip("ray")
    flags = ["--num_episodes=3", "--checkpoint_step=best", "--record_file=a.mp4"]
    flags += [f"--conf_param=TrainerConfig.unroll_{each}" for each in ("nodes='rig'", "cores=None")]
    run = play(runs, root, *flags).finish()
    assert printed_returns(run) == printed_returns(played[0])
    assert run.log.events().count("reset") == 3
    run.log.assert_stopped_safely()
    assert ages(decode(runs.folder / "a.mp4")[1]).count(8) == 3


def test_the_plant_of_a_live_run_is_not_opened(root, runs):
    with held(root):
        run = play(runs, root).finish(2)
    assert "only one driver" in run.output and not run.log.events()


def test_a_finished_run_is_not_played_while_its_sweep_drives_the_plant(root, runs):
    sweep = runs.folder / "sweep"
    shutil.copytree(root, finished := sweep / "001-seed=1")
    (sweep / "sweep.json").write_text("{}")
    with held(sweep):
        run = play(runs, finished, "--rate=0", "--conf_param=TrainerConfig.unroll_max_action_change=1.0")
        assert "A sweep or a player is using" in run.finish(2).output
        assert not (runs.folder / "played.log").exists()
        with pytest.raises(ConfError, match="A sweep"), sole_use_of([root, finished], is_real_time=False):
            pass
        (finished / "summary.json").write_text('{"rate_asked": null}')
        with sole_use_of([finished], is_real_time=False):
            pass
    assert "above the trained 100 Hz the action may change faster" in run.output
    with sole_use_of([finished, finished], True), pytest.raises(BlockingIOError), held(sweep):
        pass
    with pytest.raises(ConfError, match="one of the runs in it"):
        open_run(sweep)


def test_checkpoints_are_chosen_by_step_and_bad_choices_list_them(root, tmp_path):
    shutil.copytree(root, copy := tmp_path / "copy")
    assert [open_run(copy, step).env_steps for step in (None, "0", "00080")] == [80, 0, 80]
    with pytest.raises(ConfError, match="Choose from: 0, 80, best"):
        open_run(copy, "7")
    os.truncate(checkpoint_paths(copy)[80], 100)
    with pytest.raises(ConfError, match="damaged"):
        open_run(copy, "80")
    with pytest.raises(ConfError, match="untrained"):  # It falls back to the checkpoint of step 0.
        open_run(copy)
    shutil.rmtree(copy / "checkpoints")
    for folder, words in [(copy, "no checkpoint"), (tmp_path, "no saved conf"), (copy / "x", "no folder")]:
        with pytest.raises(ConfError, match=words):
            open_run(folder)


def test_a_conf_that_does_not_fit_the_checkpoint_is_refused(root):
    run = open_run(root, None, ["SacAlgorithm.actor_hidden_sizes=(9,)"])
    layout = run.stored_layout()
    with pytest.raises(ConfError, match="networks do not fit"):
        run.agent(layout.observation_space, layout.action_space)
    with pytest.raises(ConfError, match="spaces do not fit"):
        run.agent(layout.observation_space, Plant.action_space)


def test_the_spaces_need_no_experience(root, tmp_path):
    shutil.copytree(root, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("experience"))
    assert open_run(copy, "best").stored_layout().action_space.high == 3


@pytest.mark.parametrize(
    ("command", "flag", "words"),
    [
        ("play", "--record_file=a.avi", ".mp4 or .gif"),
        ("play", "--rate=fast", "steps per second"),
        ("export", "--policy_file=a.pt", ".pt2"),
        ("export", f"--policy_file={__file__}/a.pt2", "is no folder that you may write to"),
        ("export", "--checkpoint_step=3", "Say what to export"),
    ],
)
def test_bad_flags_are_refused_without_torch(command, flag, words):
    arguments = [sys.executable, "-X", "importtime", "-m", f"alf_async.{command}", "--root_dir=x", flag]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 2 and words in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
