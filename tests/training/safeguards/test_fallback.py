"""The fallback, as the motor sees it."""

import json
import sys
import time
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from commands import export_policy, report_page
from fake_policies import Constant
from fakes import FakeClock
from hypothesis import given, settings
from hypothesis import strategies as st
from run_files import stored_rows
from training.safeguards.ledge import GUARDED, Ledge, back_off, motor, near_the_edge, train, was_stopped
from unrollers import SyncUnroller

from alf_async import AlgStep, AsyncUnroller, ConfError, Policy, StepType, UnrollerError


def drive(env, steps=20, command=1.0, **options):
    """Returns the rows of a policy that always gives this command."""
    options = {"is_unsafe": near_the_edge, "fallback_policy": back_off, "max_env_steps": steps, **options}
    act = lambda policy, seen: policy(seen["observation"] if isinstance(seen, dict) else seen)  # noqa: E731
    with SyncUnroller(env if callable(env) else lambda: env, Constant, act, **options) as unroller:
        unroller.update_parameter(Constant(command))
        return unroller.gather_unroll_results(10**6).rows


def commands(env):
    return [round(command, 3) for _, command in env.steps]


def test_it_drives_from_the_first_unsafe_observation_and_hands_back_later():
    rows = drive(env := Ledge(), steps=12, handback_steps=3)
    assert commands(env) == [1, 1, 1, -0.5, -0.5, -0.5, -0.5, 1, 1, -0.5, -0.5, -0.5]
    assert rows["prev_action"][1:, 0].tolist() == commands(env)
    assert rows["fallback_steps"][:10].tolist() == [0, 0, 0, 1, 2, 3, 4, 0, 0, 1]
    assert rows["unsafe"][:10].nonzero()[0].tolist() == [3, 9]


@settings(max_examples=30)
@given(st.lists(st.booleans(), min_size=30, max_size=30), st.integers(1, 6), st.integers(2, 30))
def test_the_policy_acts_only_when_its_episode_has_been_safe_for_long_enough(verdicts, handback, episode):
    env = Ledge(episode=episode, start=0)
    is_unsafe = lambda observation: verdicts[min(len(env.steps), 29)]  # noqa: E731
    drive(env, 30, command=0.01, is_unsafe=is_unsafe, handback_steps=handback)
    expected = [any(verdicts[max(at - handback, at - at % episode) : at + 1]) for at in range(30)]
    assert [command < 0 for command in commands(env)] == expected


def test_its_actions_pass_the_limit_on_change_and_the_filter():
    options = {"max_action_change": 0.5, "action_filter": lambda _, action: np.maximum(action, -0.75)}
    drive(env := Ledge(), steps=8, fallback_policy=lambda _: [-7.0], **options)
    assert commands(env) == [0.5, 1, 1, 1, 0.5, 0, -0.5, -0.75]


@pytest.mark.parametrize(
    ("options", "command"),
    [({"base_policy": lambda _: [-0.25], "residual_scale": 1.25}, -0.25), ({"safe_action": -0.125}, -0.125)],
)
def test_by_default_it_is_the_base_or_else_the_calm_command(options, command):
    drive(env := Ledge(), steps=5, fallback_policy=None, **options)
    assert commands(env)[:5] == [1, 1, 1, command, command]


def test_a_class_starts_anew_at_each_handover():
    class Recovery:
        def reset(self):
            self._script = iter([-1, -0.5, -0.5])

        def __call__(self, observation):
            return [next(self._script)]

    drive(env := Ledge(), steps=11, fallback_policy=Recovery, handback_steps=2)
    assert commands(env) == [1, 1, 1, -1, -0.5, -0.5, 1, 1, -1, -0.5, -0.5]


def test_a_person_overrules_it():
    rows = drive(env := Ledge(helped=[3, 4]), steps=6)
    assert commands(env) == rows["prev_action"][1:, 0].tolist() == [1, 1, 1, 0, 0, -0.5]


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_each_env_has_its_own(mode):
    envs = [Ledge(start=0.7, episode=4), Ledge(start=0, episode=5)]
    if mode:
        drive(lambda: gym.vector.SyncVectorEnv([lambda e=e: e for e in envs], autoreset_mode=mode), steps=14)
    else:
        drive(iter(envs).__next__, steps=14, num_envs=2)
    assert commands(envs[0])[:6] == [1, -0.5, -0.5, -0.5, 1, -0.5] and set(commands(envs[1])) == {1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_unsafe": lambda seen: None if seen[0] > 0.75 else False}, "is_unsafe returned None"),
        ({"is_unsafe": lambda seen: np.nan if seen[0] > 0.75 else 0}, "is NaN"),
        ({"is_unsafe": lambda seen: [True, False] if seen[0] > 0.75 else 0}, "has shape"),
        ({"is_unsafe": partial(near_the_edge, fault="raise")}, "range finder is gone"),
        ({"fallback_policy": lambda _: 1 / 0}, "ZeroDivisionError"),
        ({"fallback_policy": lambda _: [np.nan]}, "fallback_policy's action is not finite"),
    ],
)
def test_a_function_that_fails_stops_the_plant_without_another_command(options, cause):
    with pytest.raises(UnrollerError, match=cause):
        drive(env := Ledge(), **options)
    assert (commands(env), env.stops) == ([1, 1, 1], 1)


@pytest.mark.parametrize("name", ["is_unsafe", "fallback_policy"])
def test_a_function_that_cannot_keep_the_rate_stops_the_plant(name):
    def slow(observation):
        clock.time += 0.011
        return {"is_unsafe": near_the_edge, "fallback_policy": back_off}[name](observation)

    clock = FakeClock()
    with pytest.raises(UnrollerError, match=f"{name} has taken longer than a step"):
        drive(env := Ledge(), clock=clock, step_interval=0.01, **{name: slow})
    assert (len(env.steps), env.stops) == (4 if name == "is_unsafe" else 7, 1)


@pytest.mark.parametrize("name", ["fallback_policy", "handback_steps"])
def test_its_settings_are_refused_without_is_unsafe(name):
    options = {"fallback_policy": back_off, "handback_steps": 3}
    with pytest.raises(ConfError, match=f"{name}.* needs is_unsafe"):
        SyncUnroller(Ledge, Constant, **{name: options[name]})


class SlowPlanner(Policy):
    """Plans to push on from wherever it is safe, with a command that tells where that was."""

    def rollout_step(self, time_step, state):
        time.sleep(0.05)
        return AlgStep((time_step.observation + 0.25)[:, None].expand(-1, 200, -1))


def test_a_chunk_from_before_the_handover_is_never_gone_on_with(tmp_path):
    options = {"is_unsafe": near_the_edge, "fallback_policy": back_off, "handback_steps": 1}
    env = partial(Ledge, str(tmp_path / "motor"), episode=1000)
    with AsyncUnroller(
        env, SlowPlanner, step_interval=0.005, chunk_length=200, max_env_steps=150, **options
    ) as unroller:
        unroller.update_parameter(SlowPlanner())
        unroller.gather_unroll_results(151)
    places, sent = motor(tmp_path / "motor")
    handed_back = np.flatnonzero((sent[:-1] < 0) & (sent[1:] > 0)) + 1
    assert places.max() < 0.9 and len(handed_back)
    for at in handed_back:
        safe_since = np.flatnonzero(places[:at] > 0.75)[-1] + 1
        assert np.isclose(places[safe_since : at + 1] + 0.25, sent[at]).any()


def test_a_function_that_hangs_stops_the_plant(runs):
    lines = [*GUARDED, "near_the_edge.fault = 'hang'"]
    run = train(runs, *lines, async_unroll=True, unroll_step_interval=0.05, unroll_action_timeout=0.5).finish(
        1
    )
    assert "is_unsafe" in run.output and "action_timeout" in run.output
    assert motor(run.motor)[1].tolist() == [1, 1, 1] and was_stopped(run.motor)


def test_handovers_are_counted_across_a_resume_and_the_fallback_goes_where_the_policy_goes(runs):
    def handovers(run):
        sent = motor(run.motor)[1]
        return int(((sent[:-1] > 0) & (sent[1:] < 0)).sum())

    first = train(runs, *GUARDED, num_env_steps=100).finish()
    second = train(runs, *GUARDED, num_env_steps=200).finish()
    count = handovers(first) + handovers(second)
    assert second.summary["handovers"] == count > 6 and f"handovers: {count}" in second.output
    assert f"<dt>Handovers</dt><dd>{count}</dd>" in report_page(runs.root_dir, runs.folder)
    assert second.summary["replay_steps"] == 200 and second.summary["credited"]["mean_return"] is None

    second.motor.write_text("")
    played = runs.start(
        [sys.executable, "-m", "alf_async.play", f"--root_dir={runs.root_dir}", "--num_episodes=1"]
    )
    played.finish()
    assert f"handovers: {handovers(second)}" in played.output
    assert motor(second.motor)[0].max() <= 0.85

    path = runs.folder / "policy.pt2"
    assert "fallback are NOT in the file" in export_policy(runs.root_dir, path)
    with zipfile.ZipFile(path) as archive:
        [facts] = (name for name in archive.namelist() if name.endswith("alf_async.json"))
        assert json.loads(archive.read(facts))["lacks"] == ["fallback"]

    source, runs.root_dir = runs.root_dir, runs.folder / "next"
    refused = train(runs, init_from=str(source), trusted_runs=str(source), num_env_steps=50).finish(2)
    assert "was trained with a fallback" in refused.output and not refused.motor.exists()


def test_a_trained_run_is_a_fallback_also_once_its_folder_has_gone(runs):
    source = runs.root_dir
    train(runs, "Pushing.command = -0.25", num_env_steps=20).finish()
    runs.root_dir = runs.folder / "next"
    settings = {"fallback_policy": str(source), "trusted_runs": str(source)}
    first = train(runs, GUARDED[0], num_env_steps=5, **settings).finish()
    (source / "checkpoints").rename(source / "gone")
    second = train(runs, GUARDED[0], num_env_steps=10, **settings).finish()
    assert motor(first.motor)[1].tolist() == motor(second.motor)[1].tolist() == [1, 1, 1, -0.25, -0.25]


def test_a_fallback_that_cannot_make_the_plant_safe_is_told_of(runs):
    run = train(runs, GUARDED[0], env={"episode": 1000}, num_env_steps=600).finish()
    assert "has driven for 500 steps in a row" in run.output
    assert (stored_rows(runs.root_dir)["step_type"] == StepType.MID).sum() == 600
