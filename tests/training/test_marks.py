"""Marks from the control command and the keyboard, and a classifier that is learned from them."""

import os
import pty
import re
import shutil
import signal
import sys

import numpy as np
import pytest
import scenes
import torch
from commands import call
from folders import FIXTURES
from internal.core import Layout
from run_files import stored_rows
from training.learners.test_learners import OffPolicySpy, build

import alf_async as alf
from alf_async.tools.control import ask

ENDLESS = {"episode": 10**9}
SLIDE = "import scenes", "create_environment.env_name = 'scenes:Slide-v0'"
TELLER = "import scenes", "TrainerConfig.algorithm_ctor = @RewardTeller"
NOTHING, A_SUCCESS = "[(0.0, 0.5)]", "[(0.0, 0.5), (1.0, 0.0)]"


def control(run, word, **flags):
    return call("control", word, root_dir=run.root_dir, **flags)


def ends(run):
    rows = stored_rows(run.root_dir)
    return rows[(rows["step_type"] == alf.StepType.LAST) | (rows["mark"] != 0)]


def wait_until_taught(run, pairs):
    run.wait_for(lambda: re.findall("Taught: (.*)", run.output)[-1:] == [pairs], f"it is taught {pairs}")


@pytest.mark.parametrize("is_async", [True, False])
def test_a_mark_ends_the_episode_at_the_motor_and_leaves_the_envs_reward(runs, is_async):
    run = runs.train(env=ENDLESS, async_unroll=is_async).wait_for_steps(100)
    assert re.fullmatch(
        r"The episode that ended after [\d,]+ steps is marked as a success.\n", control(run, "success")
    )
    run.wait_for_steps(run.steps + 400)
    assert "failure" in control(run, "failure")
    run.wait_for(lambda: run.log.events().count("reset") == 3, "the third reset")
    control(run, "stop")
    marked, events = ends(run.finish()), run.log.events()
    assert (marked["mark"].tolist(), marked["discount"].tolist()) == ([1, -1], [1, 1])
    assert (
        np.diff(np.flatnonzero(np.equal(events, "reset"))).tolist() == (marked["episode_length"] + 1).tolist()
    )
    assert (marked["reward"] == marked["prev_action"][:, 0]).all()
    assert [run.summary[key] for key in ("episodes", "success_rate", "dropped_steps")] == [2, 0.5, 0]

    assert "has no mark now" in control(run, "unmark")
    assert ends(run)["mark"].tolist() == [1, 0]
    control(run, "unmark")
    with pytest.raises(alf.AlfError, match="no mark to take back"):
        control(run, "unmark")


def test_marks_are_the_reward_and_one_that_is_taken_back_is_unlearned(runs):
    settings = {"reward_from": "marks", "mini_batch_size": 256, "unroll_step_interval": 0.02}
    run = runs.train(*TELLER, env=ENDLESS, **settings)
    wait_until_taught(run, NOTHING)
    control(run, "success")
    wait_until_taught(run, A_SUCCESS)
    assert ends(run)[["reward", "episode_return", "discount"]].tolist() == [(1, 1, 0)]
    control(run, "unmark")
    wait_until_taught(run, NOTHING)
    assert ends(run)[["reward", "episode_return", "discount"]].tolist() == [(0, 0, 1)]

    run.wait_for_steps(run.steps + 100)
    running = stored_rows(run.root_dir)[-1]
    with pytest.raises(alf.AlfError, match="has not ended there"):
        ask(run.root_dir, "success", 60, end={"source": 0, "time": float(running["time"])})
    control(run, "pause")  # The episode that this has cut can still be marked, and nothing moves for it.
    events = run.log.events()
    control(run, "success")
    wait_until_taught(run, A_SUCCESS)
    control(run, "stop")
    assert run.finish().log.events()[len(events) :] == ["safe_stop", "close"]
    wait_until_taught(runs.train(*TELLER, env=ENDLESS, **settings), A_SUCCESS)


def test_a_mark_that_comes_just_after_an_episodes_end_is_for_that_episode(runs):
    (runs.folder / "patient.py").write_text(
        "from alf_async.training.observers import marks\nmarks._LATE_SECONDS = 60"
    )
    run = runs.train("import patient", env=ENDLESS).wait_for_steps(100)
    control(run, "success")
    run.wait_for_steps(run.steps + 100)
    control(run, "failure")
    control(run, "stop")
    assert (ends(run.finish())["mark"].tolist(), run.log.events().count("reset")) == ([-1], 2)


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_mark_is_for_one_of_several_envs(runs, is_vector):
    lines = ["create_environment.num_parallel_environments = 2", "TrainerConfig.num_unrollers = 2"]
    if is_vector:
        (runs.folder / "four.py").write_text(
            "import alf_async, fakes, gymnasium\n@alf_async.configurable\ndef four(**settings):\n"
            "    return gymnasium.vector.SyncVectorEnv([lambda: fakes.Plant(**settings)] * 4)"
        )
        lines = [
            "import four",
            "create_environment.env_name = None",
            "create_environment.env_factory = @four",
        ]
    run = runs.train(*lines, env=ENDLESS)
    run.wait_for(
        lambda: any(run.root_dir.glob("experience/*.npy")) and 3 in stored_rows(run.root_dir)["source"],
        "rows",
    )
    assert "of env 3" in control(run, "failure", env=3)
    with pytest.raises(alf.AlfError, match="no env 4"):
        control(run, "success", env=4)
    run.wait_for_steps(run.steps + 100).signal(signal.SIGTERM).finish(143)
    rows = stored_rows(run.root_dir)
    assert ends(run)[["source", "mark"]].tolist() == [(3, -1)]
    assert (rows["observation"][:, 1] == rows["episode_length"]).all()
    assert np.bincount(rows["source"][rows["step_type"] == 0]).tolist() == [1 + is_vector] * 3 + [2]


def test_keys_mark_a_collection_that_keeps_only_successes(runs):
    keyboard, terminal = pty.openpty()
    (runs.folder / "c.gin").write_text(
        "create_environment.env_name = 'scenes:Slide-v0'\nimport scenes\n"
        "TrainerConfig.base_policy = @steady\n"
        f"create_environment.env_kwargs = {{'episode': 100000, 'log': '{runs.folder / 'run0.log'}'}}\n"
        "TrainerConfig.async_unroll = True\nTrainerConfig.unroll_step_interval = 0.01"
    )
    flags = "--conf=c.gin", "--root_dir=root", "--only_successful", "--num_episodes=2"
    run = runs.start([sys.executable, "-m", "alf_async.collect", *flags], terminal)
    for count, key in enumerate([b"y\n", b"n\n", b"Y \n"], 1):
        run.wait_for_steps(run.steps + 200)
        if count == 3:  # The episode that a pause has cut is kept too.
            control(run, "pause")
        os.write(keyboard, key)
        run.wait_for(lambda: run.output.count("is marked as") == count, "the mark")  # noqa: B023
    assert ends(run.finish())["mark"].tolist() == [1, 1]
    assert "discarded" in run.output and run.output.count("Paused") <= 1
    os.close(keyboard)
    os.close(terminal)

    layout = Layout(scenes.Slide().observation_space, scenes.Slide.action_space)
    first, second = ends(run)

    def shown_steps():
        agent, _ = build(OffPolicySpy, layout=layout, prior_data=str(run.root_dir), reward_from="marks")
        return next(iter(agent.members.values())).stages.shown_steps

    assert shown_steps() == first["episode_length"] + second["episode_length"]
    ask(run.root_dir, "failure", 1, end={"source": 0, "time": float(first["time"])})
    assert shown_steps() == second["episode_length"]


def marked_slides(folder, lengths, failures=()):
    """Episodes at 20 Hz that are marked as a success after each of `lengths`, or as a failure."""
    env = scenes.Slide(episode=10**9)

    def episode(length):
        seen = [env.reset()[0], *(env.step([0])[0] for _ in range(length))]
        return {
            "observation": seen,
            "action": np.zeros(length),
            "reward": np.zeros(length),
            "terminated": False,
        }

    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    alf.write_episodes(folder, map(episode, [*lengths, *failures]), step_interval=0.05, **spaces)
    (path,) = folder.glob("experience/*.npy")
    rows = np.load(path, "r+")
    rows["time"] = 1000 + 0.05 * np.arange(len(rows))
    rows["mark"][rows["step_type"] == alf.StepType.LAST] = [1] * len(lengths) + [-1] * len(failures)
    rows.flush()
    return folder


@pytest.mark.parametrize("key", ["place", "front"])
def test_a_classifier_is_tested_on_episodes_that_it_was_not_shown(tmp_path, key):
    lengths = [*range(60, 64)] * 2
    folder = marked_slides(tmp_path / "honest", lengths, failures=[30, 45, 50])
    printed = call("learn_reward", folder, out=tmp_path / "good.pt", input=key, updates=100)
    assert int(re.search(r"False positives +(\d+) of 580 steps", printed)[1]) <= 4, (
        printed
    )  # A pixel is 4 steps.
    assert int(re.search(r"Recognised +(\d) of 8", printed)[1]) >= 6, printed


def test_a_classifier_that_is_fooled_says_so(tmp_path):
    folder = marked_slides(tmp_path / "run", [60] * 30 + [100] * 4)
    printed = call("learn_reward", folder, out=tmp_path / "poor.pt", input="place", updates=300)
    assert re.search(r"False positives +[1-9]\d* of .* in 4 of 34 episodes", printed), printed
    assert "would learn to fool it" in printed and "seen no failure" in printed


def test_wrong_requests_for_a_classifier_are_refused(tmp_path):
    folder, out = marked_slides(tmp_path / "run", [20] * 4), tmp_path / "out.pt"
    for flags, message in [({}, "Only 4 episodes"), ({"input": "frnt"}, "Did you mean 'observation/front'")]:
        with pytest.raises(alf.ConfError, match=message):
            call("learn_reward", folder, out=out, **flags)
    out.touch()
    with pytest.raises(alf.ConfError, match="exists"):
        call("learn_reward", folder, out=out)


def test_a_classifier_ends_episodes_and_later_marks_correct_it(runs):
    """The stored classifier takes the block for arrived after some 60 steps."""
    shutil.copy(FIXTURES / "success_classifier_1.pt", path := runs.folder / "success.pt")
    settings = {"reward_from": str(path), "mini_batch_size": 256, "unroll_step_interval": 0.01}
    run = runs.train(*SLIDE, *TELLER, env={"episode": 150}, **settings)
    wait_until_taught(run, A_SUCCESS)
    run.wait_for(lambda: len(ends(run)) >= 3, "three episodes")
    control(run, "pause")
    recognised = ends(run)
    assert {*recognised[["mark", "reward"]].tolist()} == {(2, 1)} and recognised["episode_length"].min() >= 55
    for end in recognised[:2]:
        ask(run.root_dir, "failure", 60, end={"source": 0, "time": float(end["time"])})
    run.wait_for(lambda: run.output.count("has learned from that mark") == 2, "the corrections")
    assert ends(run)["mark"][:2].tolist() == [-1, -1]
    control(run, "stop")
    before, after = (torch.load(each) for each in (path, run.finish().root_dir / "success_classifier.pt"))
    assert len(after["examples"]) == len(before["examples"]) + 2
    run = runs.train(*SLIDE, *TELLER, env={"episode": 150}, **settings).wait_for_steps(1)
    assert "as marks have corrected it" in run.output


def test_a_classifier_that_does_not_fit_is_refused_before_the_plant_moves(runs):
    run = runs.train(reward_from=str(FIXTURES / "success_classifier_1.pt")).finish(2)
    assert "reads observation/place" in run.output and "reset" not in run.log.events()
