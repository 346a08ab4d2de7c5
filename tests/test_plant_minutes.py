"""The verdicts of benchmarks/plant_minutes.py, and the seeds that it keeps from tuning."""

import sys

import pytest
from folders import ROOT

sys.path.append(str(ROOT / "benchmarks"))

import plant_minutes
from checkups import falls


@pytest.mark.parametrize(
    ("returns", "fallen"),
    [
        ([0, 3000, 50, 2000, 1500, 1600, 4000], []),  # The first half may have a fall.
        ([0, 3000, 50, 1499, 3200, 1599, 4000], [3, 5]),
        ([1000, 400, 300, 490, 600, 800, 900], [3]),  # Standing still was the best.
        ([-1200, -600, -200, -690, -150, -680, -160], [5]),
    ],
)
def test_a_fall_loses_half_of_the_best_so_far(returns, fallen):
    assert [step for step, _, _ in falls([*enumerate(returns)])] == fallen


def test_a_failed_run_counts_as_the_worst_seed():
    task, good = plant_minutes.TABLE["Ant-v5"], {"score": 1500, "falls": []}
    assert [*plant_minutes.shortcomings(task, [good, good, {"score": 1000}])] == []
    assert [*plant_minutes.shortcomings(task, [good, good, {}])] == ["a failed run", "the worst seed"]
    assert "the median" in plant_minutes.shortcomings(task, [good, {}, {}])


@pytest.mark.parametrize("flags", ["--tuning_seeds 1 201", "--conf_param XqcAlgorithm.gamma=0.9"])
def test_the_reported_seeds_take_no_part_in_tuning(flags, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["plant_minutes.py", *flags.split(), f"--output={tmp_path}"])
    with pytest.raises(SystemExit):
        plant_minutes.main()
    assert "report" in capsys.readouterr().err.splitlines()[-1] and not [*tmp_path.iterdir()]
