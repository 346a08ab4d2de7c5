import os
import pty
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
from fakes import FakeClock, Plant
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.config import TrainerConfig, load_conf
from internal.training import load_run_conf
from internal.unroll import Pacer
from training.head_start.cues import episodes, layout_of, store
from training.learners.streams import LAYOUT

from alf_async.tools.check.measurement import Measurement, advice, missed_share, report
from alf_async.tools.check.preflight import brief_settings, open_stand_in

MS = 0.001
CHECK = [sys.executable, "-m", "alf_async.check"]


def measure(env=MS, policy=0.1 * MS, stalls=0.0, interval=10 * MS, count=1000, **settings):
    """Ticks as the real pacer gives them. A stall comes on top of the wait for a deadline."""
    clock, rows = FakeClock(), LAYOUT.empty(count)
    pacer = Pacer(interval, 0.001, clock)
    rows["sequence"], rows["env_step_time"], rows["policy_time"] = np.arange(count), env, policy
    for row, stall in zip(rows, np.broadcast_to(stalls, count), strict=True):
        clock.time = max(clock.time, pacer.deadline) + float(stall)
        row["time"] = pacer.wait()
        row["lateness"], row["missed_ticks"] = pacer.lateness, pacer.missed
        clock.time += float(row["env_step_time"]) + float(row["policy_time"])
    rows["step_time"][1:] = np.diff(rows["time"])
    config = TrainerConfig(**{"async_unroll": True, "unroll_step_interval": interval, **settings})
    return Measurement(config, rows, seconds=clock.time - 1000, updates=100)


def now_and_then(seconds, times, usual=0.0, count=1000):
    values = np.full(count, usual)
    values[np.linspace(5, count - 5, times, dtype=int)] = seconds
    return values


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(1, 20), st.floats(1, 20))
def test_ticks_measured_at_one_rate_predict_the_pacer_at_another(seed, first_ms, second_ms):
    env, stalls = np.random.default_rng(seed).exponential([[3 * MS], [MS]], (2, 200))
    first, second = (measure(env, stalls=stalls, interval=ms * MS, count=200) for ms in (first_ms, second_ms))
    predicted = missed_share(second.interval, first.work, first.hold_ups)
    assert predicted == pytest.approx(second.missed / second.due, abs=0.005)


@pytest.mark.parametrize(("env", "holds", "rate"), [(3.9 * MS, True, 250), (24.9 * MS, False, 40)])
def test_steady_work_sets_the_highest_rate(env, holds, rate):
    measured = measure(env)
    assert (measured.holds, measured.highest_rate) == (holds, rate)
    assert measure(env, interval=1 / rate).holds
    assert not measure(env, interval=1 / (1.1 * rate)).holds


def test_a_rate_holds_with_under_one_percent_missed():
    assert measure(stalls=now_and_then(10 * MS, 9, count=990), count=990).holds
    at_the_limit = measure(stalls=now_and_then(10 * MS, 10, count=990), count=990)
    assert not at_the_limit.holds
    assert "100 Hz DOES NOT HOLD: 10 of 1,000 ticks missed (1.00%" in report(at_the_limit)


def test_the_envs_of_an_unroller_count_as_one_tick():
    one = measure(stalls=now_and_then(10 * MS, 3))
    steps = one.steps.repeat(4)
    steps["source"] = np.arange(len(steps)) % 4
    two_pairs = replace(one, steps=steps, envs_per_unroller=2)
    assert (two_pairs.missed, two_pairs.due, two_pairs.highest_rate) == (6, 2006, one.highest_rate)


def test_the_table_has_the_median_the_p99_and_the_worst():
    lines = [line.split() for line in report(measure(now_and_then(4 * MS, 20, MS))).splitlines()]
    assert ["env.step", "1.00", "ms", "4.00", "ms", "4.00", "ms"] in lines
    assert ["policy", "(numpy)", "100", "us", "100", "us", "100", "us"] in lines
    assert ["idle", "8.90", "ms", "5.90", "ms", "5.90", "ms"] in lines


STALLS = now_and_then(30 * MS, 20)
TUNED = {"unroll_cores": [0], "unroll_priority": 50, "unroll_lock_memory": True}


@pytest.mark.parametrize(
    ("options", "changes", "tips"),
    [
        ({}, {}, []),
        ({"env": 24.9 * MS}, {}, ["env.step takes 24.90 ms", "unroll_step_interval = 0.025"]),
        ({"env": 8 * MS}, {}, ["env.step takes 8.00 ms"]),
        ({"policy": 15 * MS}, {"backend": "torch"}, ["`traceable`", "ask for less"]),
        ({"stalls": STALLS}, {}, ["unroll_priority = 50", "ask for less"]),
        ({"stalls": STALLS, **TUNED}, {}, ["real-time kernel", "ask for less"]),
        ({"stalls": STALLS, "async_unroll": False}, {}, ["ask for less", "async_unroll = True"]),
        ({}, {"fallback_reason": "it calls sort"}, ["because it calls sort."]),
        ({}, {"dropped_steps": 3}, ["unroll_queue_size"]),
        ({}, {"updates": 0}, ["No update ended"]),
        ({"count": 50}, {}, ["--seconds 3 or more"]),
    ],
)
def test_advice_names_the_cause_and_no_other(options, changes, tips):
    for tip, words in zip(advice(replace(measure(**options), **changes)), tips, strict=True):
        assert words in tip


def test_sync_ticks_promise_no_higher_rate():
    assert "at least 100 Hz" in report(measure(async_unroll=False))


def test_without_an_interval_it_reports_steps_per_second():
    free = measure(env=0.9 * MS, interval=0)
    assert free.holds
    assert "1,000.0 steps/s" in report(free)
    assert "Highest rate" not in report(free)
    assert "its own clock" in report(replace(free, has_own_clock=True))


@pytest.mark.parametrize(
    ("algorithm", "interval", "collected", "unrolled"),
    [("Sac", 0.01, 4, 100), ("Sac", 0, 4, 5000), ("Ppo", 0.1, 10, 10), ("Ppo", 0, 50_000, 5000)],
)
def test_learning_starts_soon_and_the_rate_is_kept(tmp_path, algorithm, interval, collected, unrolled):
    (conf := tmp_path / "conf.gin").touch()
    lines = [f"algorithm_ctor=@{algorithm}Algorithm", f"unroll_step_interval={interval}", "num_env_steps=9"]
    lines += ["initial_collect_steps=50000", "unroll_length=5000"]
    overrides = ["create_environment.env_name='Pendulum-v1'", *(f"TrainerConfig.{line}" for line in lines)]
    try:
        run_conf = load_run_conf(conf, overrides)
        config = brief_settings(run_conf.trainer, run_conf.options(), seconds=10)
    finally:
        load_conf(conf)
    assert (config.initial_collect_steps, config.unroll_length) == (collected, unrolled)
    assert (config.unroll_step_interval, config.num_env_steps) == (interval, 0)


def test_a_vector_env_gets_a_stand_in_of_its_size(log):
    envs = open_stand_in(None, lambda: SyncVectorEnv([lambda: Plant(log.path)] * 2))
    envs.reset()
    assert envs.step(envs.action_space.sample())[0].shape == (2, 3)
    assert log.events() == ["open"] * 2 + ["safe_stop"] * 2 + ["close"] * 2


@pytest.fixture
def check(runs, monkeypatch):
    """Starts the command on a Plant whose learner would not train for a long time."""
    (temporary := runs.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))

    def start(flags, *lines, **settings):
        monkeypatch.setattr(runs, "command", lambda conf, *_, **__: runs.start([*CHECK, conf, *flags]))
        return runs.train(*lines, initial_collect_steps=10**6, **settings)

    yield start
    assert not list(temporary.glob("alf_async*"))
    assert not (runs.folder / "runs").exists()


def test_a_rate_that_holds_exits_with_0_after_moving_the_env_no_faster(check):
    run = check(["--seconds=1.2"], unroll_step_interval=0.4).finish(0)
    assert run.output.index("will MOVE the env") < run.output.index("2.5 Hz HOLDS")
    assert np.diff(run.log.times()).min() > 0.2
    assert run.log.actions()[-1] > 0  # the number of updates
    run.log.assert_stopped_safely()


def test_a_rate_that_does_not_hold_exits_with_1_and_a_stand_in_spares_the_env(check):
    safe_action = "create_environment.safe_action = [0.0]"
    run = check(["--seconds=0.3", "--stand_in"], safe_action, unroll_step_interval=1e-6).finish(1)
    assert "DOES NOT HOLD" in run.output
    assert "A stand-in was stepped" in run.output
    assert run.log.events() == ["open", "safe_stop", "close"]


def test_a_signal_stops_the_env_safely(check):
    run = check(["--seconds=600"], async_unroll=False).wait_for_steps(20).signal(signal.SIGTERM).finish(143)
    assert "no verdict" in run.output
    run.log.assert_stopped_safely()


def test_it_says_that_it_pretrains(runs):
    shown = store(runs.folder / "shown", layout_of(), episodes(layout_of(), 2))
    lines = ["algorithm_ctor = @SacAlgorithm", f"prior_data = '{shown}'", "pretrain_updates = 1000000"]
    conf = ["import training.head_start.cues", "create_environment.env_name = 'Cue-v0'"]
    (runs.folder / "cue.gin").write_text("\n".join([*conf, *(f"TrainerConfig.{line}" for line in lines)]))
    run, words = runs.start([*CHECK, "--conf=cue.gin"]), "Pretraining for 1,000,000 updates"
    run.wait_for(lambda: words in run.output, words).signal(signal.SIGTERM).finish(143)


def test_a_terminal_gets_time_to_call_it_off(runs, log):
    flags = ["--conf=sac_pendulum", "--conf_param=create_environment.env_name='fakes:Plant-v0'"]
    flags.append(f"--conf_param=create_environment.env_kwargs={ {'log': log.path} }")
    ours, theirs = pty.openpty()
    run = runs.start(CHECK + flags, terminal=theirs)
    run.wait_for(lambda: "Press Ctrl-C" in run.output, "the warning").signal(signal.SIGINT).finish(130)
    os.close(ours)
    os.close(theirs)
    assert log.events() == []


def test_bad_flags_and_confs_exit_with_2(runs):
    assert "positive" in runs.start([*CHECK, "--conf=sac_pendulum", "--seconds=nan"]).finish(2).output
    assert "absent.gin" in runs.start([*CHECK, "--conf=absent.gin"]).finish(2).output
