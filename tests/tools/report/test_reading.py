"""What the report makes of a run's files, against runs whose true history is known."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.core import NO_ROW, PredecessorFinder, join_rows
from internal.saved import StoredExperience
from tools.report.made_up import FIRST, INTERVAL, LAST, Folder, Plant, trial

from alf_async import ConfError
from alf_async.tools.report import history, scan
from alf_async.tools.report.history import DROPPED, EVALUATION, MISSED, RETURN, History
from alf_async.tools.report.run import load_runs
from alf_async.tools.report.scan import Durations
from alf_async.tools.report.verdict import judge

HAPPENINGS = st.sampled_from(["tick", "miss", "drop", "pause", "restart"])


@settings(max_examples=40)
@given(
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(0, 1), HAPPENINGS), max_size=20),
    st.sets(st.integers(7, 200), max_size=3),
    st.integers(7, 60),
)
def test_counts_are_true_however_rows_are_mixed_and_cut(envs, script, cuts, piece_rows):
    # The second unroller's host has a clock that is years off.
    plants = [Plant(envs, episode=5).tick(), Plant(envs, first_source=envs, episode=7, time=3.0).tick()]
    parts, pauses, restarts = [plant.take() for plant in plants], 0, 0
    for index, happening in script:
        plant = plants[index]
        if happening == "pause":
            plant.reset()
        elif happening == "restart":
            plant.restart()
        elif happening == "drop":
            plant.tick(2, arrives=False)
        pauses, restarts = pauses + (happening == "pause"), restarts + (happening == "restart")
        parts.append(plant.tick(missed=3 * (happening == "miss")).take())
    rows, steps = join_rows(parts), envs * sum(plant.ticks for plant in plants)
    transitions = np.cumsum([0, *(PredecessorFinder().find(rows) != NO_ROW)])
    # A file that starts with a source's very first row is one of a new launch.
    starts = [0, *(cut for cut in sorted(cuts) if cut < len(rows) and rows["sequence"][cut])]

    scanned = scan.RowScan(steps, lambda transitions: 0)
    with mock.patch.object(scan, "_PIECE_ROWS", piece_rows):
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
            scanned.add_segment(transitions[start], rows[start:end])

    assert (scanned.steps, scanned.drops.total) == (steps, steps - transitions[-1])
    assert (scanned.pauses.total, scanned.restarts.total, scanned.launches) == (pauses, restarts, [0])
    assert scanned.missed.total == sum(plant.missed for plant in plants)
    assert scanned.resets.total == np.count_nonzero(rows["step_type"] == FIRST)
    assert scanned.envs_per_unroller == envs
    assert scanned.durations["step_time"].worst <= 4.001 * INTERVAL
    returns = rows["episode_return"][rows["step_type"] == LAST]
    means = [returns[max(end - 10, 0) : end].mean() for end in range(1, len(returns) + 1)]
    assert scanned.mean_returns.total == pytest.approx(sum(means))


@settings(max_examples=40)
@given(st.lists(st.floats(1e-6, 100), min_size=1, max_size=50), st.sampled_from([0.5, 0.99]))
def test_quantiles_are_within_one_bucket(seconds, share):
    durations = Durations()
    durations.add(np.array(seconds, np.float32))
    true = np.quantile(seconds, share, method="inverted_cdf")
    assert true * 0.9999 <= durations.quantile(share) <= true * 1.024


def test_marks_lie_where_things_happened(tmp_path):
    plant = (
        Plant(episode=100).tick(30).tick(missed=2).tick(19).tick(9, arrives=False).tick(61).reset().tick(30)
    )
    resumed = Plant(episode=100).tick(50)
    folder = Folder(tmp_path).segment(plant.take()).segment(resumed.take(), 140)
    run = folder.summary(env_steps=200, missed_ticks=2, dropped_steps=10).load()
    marks = [getattr(run.rows, name).steps.tolist() for name in ("missed", "drops", "resets", "pauses")]
    assert marks == [[31], [60], [0, 100, 120, 150], [120]]
    assert (run.resumes, run.rows.restarts.total) == ([150], 0)


def test_greedy_episodes_are_not_on_the_learning_curve(tmp_path):
    rows = Plant().tick(30).take()
    rows["greedy"][11:22], rows["episode_return"][11:22] = True, 999
    assert Folder(tmp_path).segment(rows).load().curve.values.tolist() == [10, 10]


@pytest.mark.parametrize(("missed", "outcome"), [(10, "held"), (11, "missed")])
@pytest.mark.parametrize("source", ["rows", "summary"])
def test_the_limit_is_a_hundredth_of_the_ticks_that_envs_share(tmp_path, source, missed, outcome):
    folder, figures = Folder(tmp_path), {"env_steps": 4000, "missed_ticks": missed}
    if source == "rows":
        folder.segment(Plant(envs=4).tick(999).tick(missed=missed).take()).summary(**figures)
    else:
        folder.summary(envs_per_unroller=4, **figures)
    verdict = judge(folder.load())
    assert verdict.outcome == outcome
    assert verdict.reasons[0].startswith(f"{missed} of {1000 + missed:,} ticks missed")


def test_good_unrollers_do_not_hide_a_bad_one(tmp_path):
    rows = join_rows(
        [Plant().tick(500).take(), Plant(first_source=1, time=7.0).tick(97).tick(missed=2).take()]
    )
    verdict = judge(Folder(tmp_path).segment(rows).summary(env_steps=598, missed_ticks=2).load())
    assert verdict.headline == "The 100 Hz clock did not hold."
    assert "that of source 1, missed 2% of its ticks" in verdict.reasons[1]


@pytest.mark.parametrize(
    ("slow", "conf", "cause"),
    [
        (
            "env_step_time",
            "TrainerConfig.async_unroll = True",
            "env.step takes 30 ms (p99) of a tick's 10 ms",
        ),
        ("policy_time", "TrainerConfig.async_unroll = True", "The policy takes 30 ms"),
        ("observation_age", "TrainerConfig.async_unroll = True", "other load on the machine"),
        ("observation_age", "", "In sync mode"),
    ],
)
def test_a_clock_that_did_not_hold_is_given_a_cause(tmp_path, slow, conf, cause):
    rows = Plant().tick(20, missed=2).take()
    rows[slow] = 0.03
    run = Folder(tmp_path).conf(conf).segment(rows).summary(env_steps=20, missed_ticks=40).load()
    assert cause in " ".join(judge(run).reasons)


def test_a_free_running_run_is_not_judged(tmp_path):
    verdict = judge(trial(tmp_path, rate_asked=None, seconds=0.5).load())
    assert verdict[:2] == ("unjudged", "The env ran free, so no tick could be missed.")
    assert verdict.reasons[0] == "It made 200 steps a second."


def test_events_stand_in_for_rows_that_the_budget_deleted(tmp_path):
    plant = Plant(pay=2).tick(100, arrives=False)
    plant.take()
    points = [
        (40, 1.0, {RETURN: 5.0, MISSED: 3, DROPPED: 0}),
        (80, 2.0, {RETURN: 7.0, MISSED: 3, DROPPED: 10}),
        (200, 3.0, {RETURN: 20.0, MISSED: 4, DROPPED: 10}),
    ]
    folder = (
        Folder(tmp_path).segment(plant.tick(49).tick(missed=1).tick(50).take(), 90).launch(0, 0.0, points)
    )
    run = folder.summary(env_steps=200, missed_ticks=4, dropped_steps=10, mean_return=20.0).load()
    assert (run.rows.missed.steps.tolist(), run.rows.drops.steps.tolist()) == ([40, 150], [80])
    assert (run.curve.steps[:3].tolist(), run.curve.values[:3].tolist()) == ([40, 80, 110], [5, 7, 20])
    assert "covers 100 of 200 steps" in run.notes[0]


def test_without_experience_lateness_comes_from_the_histograms(tmp_path):
    points = [(100, 1.0, {}, [3.0] * 100), (200, 2.0, {}, [100.0] * 99 + [7000.0])]
    run = Folder(tmp_path).launch(0, 0.0, points).summary(env_steps=200).load()
    assert "within 128 µs of their deadline, and the worst was 7 ms late" in " ".join(judge(run).reasons)
    assert "No experience is stored" in run.notes[0]


def test_a_resume_forgets_what_a_kill_lost_and_the_time_between(tmp_path):
    folder = Folder(tmp_path).launch(0, 100.0, [(50, 101.0, {RETURN: 1.0}), (90, 102.0, {RETURN: 99.0})])
    run = folder.launch(50, 9000.0, [(80, 9003.0, {RETURN: 2.0})]).load()
    assert (run.resumes, run.steps, run.seconds) == ([50], 80, 4)
    assert run.curve.values.tolist() == [1, 2]
    assert run.seconds_at(np.array([25, 65])).tolist() == [0.5, 2.5]


def test_steps_after_a_killed_launchs_last_event_took_time_too(tmp_path):
    folder = Folder(tmp_path).launch(0, 100.0, [(50, 101.0, {})]).launch(75, 9000.0, [(100, 9003.0, {})])
    assert folder.load().seconds_at(np.array([75, 100])).tolist() == [1.5, 4.5]


def test_a_long_history_is_sampled_but_keeps_its_evaluations_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_MOST_POINTS", 10)
    points = [(step, step, {EVALUATION if step % 50 == 7 else MISSED: step}) for step in range(1, 200)]
    read = History(Folder(tmp_path).launch(0, 0.0, points).path)
    assert read[EVALUATION].steps.tolist() == [7, 57, 107, 157]
    assert 8 <= len(read[MISSED].steps) <= 12 and read.last(MISSED) == 199


def test_an_event_file_may_end_anywhere(tmp_path):
    Folder(tmp_path).launch(0, 0.0, [(1, 1.0, {RETURN: 1.0}), (2, 2.0, {RETURN: 2.0})])
    [path] = tmp_path.iterdir()
    whole, seen = path.read_bytes(), []
    for data in [*(whole[:size] for size in range(len(whole) + 1)), whole + bytes(99), whole + b"\xff" * 99]:
        path.write_bytes(data)
        seen.append(History(tmp_path)[RETURN].values.tolist())
    assert seen == sorted(seen) and seen[-4:] == [[1], [1, 2], [1, 2], [1, 2]]


def test_files_may_be_rotated_away_or_half_written_while_they_are_read(tmp_path, monkeypatch):
    plant, folder = Plant(), Folder(tmp_path)
    for before in (0, 50, 100):
        folder.segment(plant.tick(50).take(), before)
    _, second, newest = StoredExperience(tmp_path).paths
    with newest.open("ab") as file:
        file.write(b"half a row")
    add_segment = scan.RowScan.add_segment
    monkeypatch.setattr(
        scan.RowScan,
        "add_segment",
        lambda *arguments: (second.unlink(missing_ok=True), add_segment(*arguments)),
    )
    monkeypatch.setattr("alf_async.tools.report.run.is_locked", lambda _: True)
    run = folder.summary(status="running", env_steps=120).load()
    assert (run.steps, run.rows.spans, run.rows.drops.total) == (150, [(0, 50), (100, 150)], 0)
    assert judge(run).headline == "The 100 Hz clock is holding."


@pytest.mark.parametrize(("status", "mean_return"), [("running", 20), ("done", 10)])
def test_the_return_of_an_open_run_is_that_of_its_newest_rows(tmp_path, status, mean_return):
    plant = Plant().tick(10)
    plant.pay = 3
    folder = Folder(tmp_path).segment(plant.tick(10).take())
    assert folder.summary(status=status, env_steps=15, mean_return=10).load().mean_return == mean_return


def test_a_run_that_fell_silent_is_not_called_running(tmp_path):
    folder = trial(tmp_path, status="running")
    os.utime(tmp_path / "summary.json", (0, 0))
    assert (folder.load().status, judge(folder.load()).headline) == (
        "dead",
        "The 100 Hz clock held.",
    )


@pytest.mark.parametrize("name", ["summary.json", "experience/manifest.json", "conf_001/manifest.json"])
def test_a_damaged_file_is_named_and_the_rest_is_used(tmp_path, name):
    folder = trial(tmp_path)
    (tmp_path / name).write_text("{")
    run = folder.load()
    assert name.split("/")[0] in run.notes[0]
    assert (run.steps, run.mean_return) == (100, 10)


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(ConfError, match="newer alf_async"):
        trial(tmp_path, version=2).load()


def test_runs_are_found_in_folders_once_and_named_apart(tmp_path):
    first = trial(tmp_path / "sweep" / "seed1").path
    shutil.copytree(first, tmp_path / "other" / "seed1")
    (tmp_path / "sweep" / "not_started").mkdir()
    (tmp_path / "sweep" / "sweep.json").write_text("{}")
    (tmp_path / "sweep" / "circle").symlink_to(tmp_path / "sweep")
    assert [run.name for run in load_runs([first, tmp_path])] == ["sweep/seed1", "other/seed1"]
    assert [run.name for run in load_runs([tmp_path / "sweep"])] == ["seed1"]
    with pytest.raises(ConfError, match="no run in"):
        load_runs([tmp_path / "sweep" / "not_started"])
