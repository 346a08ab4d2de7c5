"""The figures of how hard each motor worked, held against the motors' own logs."""

import json
from itertools import pairwise

import numpy as np
import pytest
from arms import HIGH, LOW, events
from commands import report_page
from gymnasium import spaces
from hypothesis import given
from internal.core import Layout
from internal.training import MotorWork
from internal.unroll import UnrollOptions
from tools.report.made_up import Folder
from training.learners.streams import chunked_streams, quick
from training.test_position_plants import HOLDS, drive

from alf_async import StepType


def by_hand(episodes, low, high, change_limit):
    """Takes the commands of one motor, in a list for each unbroken stretch."""
    commands = np.concatenate(episodes)
    changes = [np.diff(np.float64(episode)) for episode in episodes]
    sizes, margin = np.abs(np.concatenate(changes)), (high - low) / 100
    return {
        "reversals": sum(a * b < 0 for each in changes for a, b in pairwise(each[each != 0])),
        "travel": sizes.sum(),
        "mean_size": np.abs(commands).mean(),
        "at_limit": np.mean((commands <= low + margin) | (commands >= high - margin)),
        "at_change_limit": np.sum(sizes >= 0.99 * change_limit) / len(commands),
    }


@quick
@given(chunked_streams())
def test_any_stream_of_rows_gives_the_figures_of_its_unbroken_stretches(chunks):
    layout = Layout(spaces.Discrete(1), spaces.Dict(arm=spaces.Box(-2, 2, (1,)), grip=spaces.Discrete(3)))
    work = MotorWork(layout, UnrollOptions(step_interval=0.5, max_action_change=3))
    stretches, stretch_of = [], {}
    for chunk in chunks:
        rows = layout.empty(len(chunk))
        for column in ("source", "sequence", "step_type"):
            rows[column] = [getattr(step, column) for step in chunk]
        rows["prev_action/arm"][:, 0] = commands = [step.name**2 % 23 % 5 - 2 for step in chunk]
        rows["prev_action/grip"] = np.mod(commands, 3)
        work.add(rows)
        for step, command in zip(chunk, commands, strict=True):
            if step.step_type != StepType.FIRST:
                if step.before not in stretch_of:
                    stretches.append([])
                stretch_of[step] = stretch_of.get(step.before, stretches[-1])
                stretch_of[step].append(command)
    if not stretches:
        assert work.in_all() is None
        return
    figures, expected = work.in_all(), by_hand(stretches, -2, 2, 3)
    expected["reversals_per_second"] = expected["reversals"] / (0.5 * len(stretch_of))
    assert figures["entries"]["action/arm[0]"] == pytest.approx(expected)
    switches = sum(a % 3 != b % 3 for each in stretches for a, b in pairwise(each))
    assert figures["entries"]["action/grip"]["reversals"] == switches
    assert work.recently() == figures


def test_the_recent_figures_leave_out_old_steps_and_a_persons():
    layout = Layout(spaces.Discrete(1), spaces.Box(-np.inf, np.inf, ()))
    rows, work = layout.empty(1300), MotorWork(layout, UnrollOptions())
    rows["sequence"], rows["step_type"] = np.arange(1300), StepType.MID
    rows["prev_action"], rows["intervened"][1200:] = np.repeat([9, 1, 9], [200, 1000, 100]), True
    work.add(rows)
    whole, recent = work.in_all(), work.recently()
    assert (whole["steps"], recent["steps"], recent["seconds"]) == (1300, 1000, None)
    assert whole["entries"]["action"]["travel"] == 16
    expected = {"reversals": 0, "reversals_per_second": None, "travel": 8, "mean_size": 1, "at_limit": 0}
    assert recent["entries"] == {"action": expected}


def episodes_in(log):
    episodes = []
    for event in log:
        if event["event"] == "reset":
            episodes.append([])
        elif event["event"] == "command":
            episodes[-1].append(event["command"])
    return [np.array(each) for each in episodes if each]


def assert_as_logged(figures, episodes):
    steps = sum(map(len, episodes))
    assert (figures["steps"], figures["seconds"]) == (steps, pytest.approx(steps * 0.005))
    for joint, (low, high) in enumerate(zip(LOW, HIGH, strict=True)):
        expected = by_hand([each[:, joint] for each in episodes], low, high, 0.5)
        expected["reversals_per_second"] = expected["reversals"] / figures["seconds"]
        assert figures["entries"][f"action[{joint}]"] == pytest.approx(expected, rel=1e-5)


def test_the_summary_and_the_report_have_what_the_motors_got_across_a_resume(runs):
    settings = {"unroll_max_action_change": 0.5, "initial_collect_steps": 1000, "async_unroll": True}
    lines = *HOLDS["place"], "XqcAlgorithm.smoothness = 0"  # so that there are many reversals to count
    first = drive(runs, "train", "arm", *lines, num_env_steps=70, **settings)
    settings |= {"evaluate": True, "eval_on_same_env": True, "num_eval_episodes": 1, "eval_interval": 20}
    settings |= {"unroll_length": 1, "async_unroll": False}
    second = drive(runs, "train", "arm2", *lines, num_env_steps=160, **settings)
    (before,), (after,) = ([*map(episodes_in, events(run.motors))] for run in (first, second))
    motors = json.loads((runs.folder / "arm/summary.json").read_text())["motors"]
    assert_as_logged(motors["whole_run"], before + after)
    assert_as_logged(motors["recent"], after)
    assert_as_logged(motors["greedy"], after[1:2])
    assert motors["whole_run"]["entries"]["action[0]"]["reversals"] > 5
    most = max(each["reversals"] for each in motors["whole_run"]["entries"].values())
    assert f"reversed most often, in {most} of 160 steps" in second.output

    page = report_page(runs.folder / "arm", runs.folder)
    rate = motors["whole_run"]["entries"]["action[1]"]["reversals_per_second"]
    assert f"<td>action[1]</td><td>{rate:.3g}</td>" in page
    assert "Motors in the last evaluation" in page


@pytest.mark.parametrize("stored", [None, {"steps": "x", "seconds": 1, "entries": {"action": []}}])
def test_figures_that_are_missing_or_damaged_stop_neither_a_resume_nor_the_report(stored, tmp_path):
    work = MotorWork(Layout(spaces.Discrete(1), spaces.Discrete(2)), UnrollOptions())
    work.go_on_from(stored)
    assert work.in_all() is None
    Folder(tmp_path).summary(env_steps=10, motors={"whole_run": stored})
    page = report_page(tmp_path, tmp_path)
    assert "does not say how hard the motors worked" in page
