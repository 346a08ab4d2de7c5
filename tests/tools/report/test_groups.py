"""Which runs belong together, what they are called, and their means."""

import csv
import io

import numpy as np
import pytest
from internal.config import Conf, ConfTexts, read_settings
from tools.report.made_up import Folder, trial

from alf_async.tools.report.comparison import as_csv, estimate, group_runs
from alf_async.tools.report.run import load_runs

PYTHON_CONF = '''"""A robot."""
import alf_async as alf

raise SystemExit("this conf was executed")
seed = {seed}
rate = {rate}
alf.config("TrainerConfig", random_seed=seed, unroll_step_interval=1 / rate)  # {comment}
alf.config({{"SacAlgorithm.gamma": {gamma}}})


def reward(state):
    return {reward}
'''


def labels(tmp_path):
    return [(group.label, len(group.runs)) for group in group_runs(load_runs([tmp_path]))]


def test_seeds_are_grouped_and_groups_are_named_by_what_differs(tmp_path):
    for seed, rate in enumerate(["1e-3", " 0.001", "0.01"]):
        overrides = [f"TrainerConfig.random_seed={seed}", f"SacAlgorithm.learning_rate={rate}", "A.same=1"]
        trial(tmp_path / str(seed), *overrides, pay=float(rate))
    trial(tmp_path / "plain", "A.same=1", pay=0)
    Folder(tmp_path / "failed_start").summary(status="failed", env_steps=0)
    assert labels(tmp_path) == [
        ("learning_rate=0.01", 1),
        ("learning_rate=0.001", 2),
        ("learning_rate=default", 1),
    ]


@pytest.mark.parametrize(("evaluation", "order"), [(1, ["x=1", "x=2"]), (None, ["x=2", "x=1"])])
def test_groups_are_ranked_as_in_a_sweep(tmp_path, evaluation, order):
    trial(tmp_path / "a", "A.x=1", pay=1, eval_return=50)
    trial(tmp_path / "b", "A.x=2", pay=2, eval_return=evaluation)
    trial(tmp_path / "cut_short", "A.x=2", pay=-9, status="stopped")
    assert [label for label, _ in labels(tmp_path)] == order


def test_different_confs_go_by_their_names(tmp_path):
    trial(tmp_path / "a", "Sac.gamma=0.9", "Td3.gamma=1", name="sac.gin", pay=3)
    trial(tmp_path / "b", "Sac.gamma=0.5", "Td3.gamma=2", name="sac.gin", pay=2)
    trial(tmp_path / "c", "Ppo.clip=0.2", name="ppo.gin")
    expected = ["sac, Sac.gamma=0.9, Td3.gamma=1", "sac, Sac.gamma=0.5, Td3.gamma=2", "ppo"]
    assert [label for label, _ in labels(tmp_path)] == expected


def test_gin_is_read_with_its_includes_macros_and_overrides():
    texts = {
        "/a.gin": "A.before = 1\ninclude 'b.gin'\nSEED = 4\nRATE = 1\nsome.module.A.after = [%RATE, @B()]\n",
        "/b.gin": "A.before = 2\nA.after = 2\nTrainerConfig.random_seed = %SEED\neval/A.x = @B\n",
    }
    conf = Conf("/a.gin", ("RATE = 7",), ConfTexts(texts, {"/a.gin": {"b.gin": "/b.gin"}}))
    assert read_settings(conf) == {"A.before": "2", "A.after": "[7, @B()]", "eval/A.x": "@B"}


@pytest.mark.parametrize(
    ("change", "differing"),
    [
        ({"seed": 2, "comment": "again"}, set()),
        ({"rate": 50}, {"rate"}),
        ({"gamma": 0.5}, {"SacAlgorithm.gamma"}),
        ({"reward": "-state"}, {"other code"}),
    ],
)
def test_python_confs_are_compared_without_being_run(change, differing):
    def settings(**values):
        text = PYTHON_CONF.format(
            **{"seed": 1, "rate": 10, "gamma": 0.9, "reward": 0, "comment": ""} | values
        )
        return set(read_settings(Conf("/a.py", (), ConfTexts({"/a.py": text}))).items())

    assert {name for name, _ in settings() ^ settings(**change)} == differing


@pytest.mark.parametrize(("runs", "t"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (121, 1.9799)])
def test_the_interval_is_students(runs, t):
    returns = np.arange(runs, dtype=float) ** 2
    _, mean, margin = estimate(returns[:, None])
    assert (mean[0], margin[0]) == pytest.approx(
        (returns.mean(), t * returns.std(ddof=1) / runs**0.5), rel=1e-4
    )


def test_the_csv_has_means_over_steps_and_time_and_extends_no_run(tmp_path):
    for seed, (pay, steps, seconds) in enumerate([(1, 100, 4.0), (2, 100, 2.0), (6, 50, 1.0)]):
        overrides = f"TrainerConfig.random_seed={seed}"
        trial(tmp_path / str(seed), overrides, pay=pay, steps=steps, seconds=seconds, name="=1+1.gin")
    rows = list(csv.DictReader(io.StringIO(as_csv(group_runs(load_runs([tmp_path]))))))
    at = {(row["axis"], float(row["x"])): [row[name] for name in list(row)[4:]] for row in rows}
    assert [*map(float, at["env_steps", 50])] == pytest.approx([3, 30, 30 - 65.724, 30 + 65.724], abs=0.01)
    assert at["env_steps", 100][:2] == at["seconds", 2][:2] == ["2", "15.0"]
    assert at["seconds", 4] == ["1", "10.0", "", ""]
    assert min(x for axis, x in at if axis == "env_steps") == 10
    assert {row["label"] for row in rows} == {"'=1+1"}
