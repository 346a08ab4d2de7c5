"""The arithmetic of benchmarks/compare: from times to figures, from runs to verdicts, and into the page."""

import math
import sys

import numpy as np
import pytest
from folders import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from compare import report
from compare.envs import next_deadline
from compare.figures import Spread, number, rate, spanning, steadiness, time_of_mean_return
from compare.results import Results, UnreadableResult
from compare.targets import TARGETS, clock, ppo, swaps, updates

CONDITIONS = {"hardware": "2 cores", "versions": "torch 2", "date": "2026-01-01", "scale": 1.0}


def results_of(target, folder, runs):
    """`runs` has, for each (case, contender), the figures of each run."""
    results = Results(folder, target.name)
    results.folder.mkdir(exist_ok=True)
    for (case, contender), repeats in runs.items():
        for repeat, figures in enumerate(repeats, 1):
            results.save(case, contender, repeat, **CONDITIONS, figures=figures)
    return results


def update_rates(folder, ours, sb3):
    """At width 256. The target's other cases hold."""
    steady = {"p99_error_us": 1, "late_percent": 0}
    runs = {
        (case, trial.contender): [steady] for trial in updates.TRIALS for case in trial.cases if "hz" in case
    }
    rates = {("sac", "ours"): ours, ("sac", "sb3"): sb3, ("sac_64", "ours"): [5], ("sac_64", "sb3"): [1]}
    rates |= {(case, "rltools"): [1] for case in ("sac", "sac_64")}
    rates |= {("xqc", contender): [1] for contender in ("ours", "products", "compiled_products")}
    runs |= {key: [{"updates_per_second": x} for x in each] for key, each in rates.items()}
    return results_of(updates.TARGET, folder, runs)


def test_steadiness_of_known_periods():
    periods = [1.0] * 195 + [0.9, 1.4, 1.4, 1.6, 3.0]  # ms
    figures = steadiness(np.cumsum([7, *periods]) / 1000, interval=0.001)
    assert figures == pytest.approx(
        {
            "steps_per_second": 200 / 0.2033,
            "median_error_us": 0,
            "p99_error_us": 402,
            "late_percent": 1,
            "longest_period_ms": 3,
        },
        abs=1e-6,
    )


def test_a_stall_across_the_edge_of_a_window_counts():
    times = np.array([0.0, 1, 5, 6, 7, 20, 21])
    assert spanning(times, 4, 8).tolist() == [1, 5, 6, 7, 20]
    assert rate(spanning(times, 4, 8)) == 4 / 19
    assert spanning(times, -1, 30).tolist() == times.tolist()


@pytest.mark.parametrize(("now", "expected"), [(10, 11), (10.4, 11), (10.6, 12), (13.2, 14)])
def test_the_clock_lent_to_peers_never_bursts(now, expected):
    assert next_deadline(10, now, interval=1) == expected


def test_the_goal_is_a_mean_of_the_latest_episodes():
    episodes = np.array([[4.0, 500], [1, 500], [5, 450], [2, 10], [3, 400], [6, 500]])
    assert time_of_mean_return(episodes, 475, count=2) == 5
    assert time_of_mean_return(episodes, 476, count=2) is None
    assert time_of_mean_return(episodes, 1, count=7) is None


def test_spread_over_runs():
    assert str(Spread.of([1234.5, 0.01234, 20])) == "20 (0.0123 to 1,234)"
    assert str(Spread.of([3, None, 5])) == "5 (3 to not reached)"
    assert math.isnan(Spread.of([]).median)
    assert number(99.96) == "100"


@pytest.mark.parametrize(
    ("ours", "sb3", "verdict"),
    [([171, 1, 180], [100, 90, 900], "holds"), ([169, 1, 999], [100], "missed"), ([171], [], "not measured")],
)
def test_medians_decide_a_verdict(tmp_path, ours, sb3, verdict):
    assert updates.TARGET.verdict(update_rates(tmp_path, ours, sb3)) == verdict


def test_one_failed_run_of_ours_misses_the_target(tmp_path):
    results = update_rates(tmp_path, [200, 200], [100])
    results.save("sac", "ours", 3, **CONDITIONS, failure="died")
    assert updates.TARGET.verdict(results) == "missed"


@pytest.mark.parametrize(("floor_us", "limit_us"), [(1, 50), (40, 80)])
def test_the_limits_of_the_clock_follow_the_empty_loop(tmp_path, floor_us, limit_us):
    runs = {("5000hz", "empty_loop"): [{"p99_error_us": floor_us, "late_percent": 0.2}]}
    error, late, *_ = clock.checks(results_of(clock.TARGET, tmp_path, runs))
    assert (error.limit, late.limit) == pytest.approx((limit_us, 0.5))


def test_a_swap_may_cost_three_copies_and_100_us(tmp_path):
    runs = {("small", "ours"): [{"swap_us": 131, "copy_us": 10}]}
    cost, *_ = swaps.checks(results_of(swaps.TARGET, tmp_path, runs))
    assert (cost.limit, cost.verdict) == (130, "missed")


@pytest.mark.parametrize(("seconds", "verdict"), [(49, "holds"), (51, "missed"), (None, "missed")])
def test_a_peer_that_was_stopped_needs_at_least_that_long(tmp_path, seconds, verdict):
    runs = {
        ("ppo", "ours"): [{"goal_seconds": seconds}],
        ("ppo", "sample_factory"): [{"goal_seconds": None, "stopped_seconds": 50}],
    }
    assert ppo.checks(results_of(ppo.TARGET, tmp_path, runs))[1].verdict == verdict


def test_writing_again_replaces_the_tables_and_keeps_the_prose(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- compare:updates -->\nstale\n<!-- /compare:updates -->\nAfter\n")
    update_rates(tmp_path, [150, 130, 140], [100])
    report.write_page(TARGETS, tmp_path, page)
    text = page.read_text()
    assert "| SAC, width 256, batch 256 | alf_async | 140 (130 to 150) | 3 |" in text
    assert text.startswith("Before\n") and "\nAfter\n" in text and "stale" not in text
    report.write_page(TARGETS, tmp_path, page)
    assert page.read_text() == text


@pytest.mark.parametrize(("text", "message"), [("{", "not a result"), ('{"format": 2}', "newer version")])
def test_a_result_that_cannot_be_read_is_named(tmp_path, text, message):
    results = update_rates(tmp_path, [1], [])
    results.path("sac", "ours", 1).write_text(text)
    with pytest.raises(UnreadableResult, match=rf"sac\.ours\.1\.json .*{message}"):
        results.records()
