"""The user's own figures and observers, and settings that do nothing."""

import csv

import pytest
from commands import report_page
from folders import ROOT
from habits import env_line
from run_files import curves_of

EXAMPLE = ROOT / "examples/unattended.py"


def test_info_keys_get_curves_in_training_and_evaluation(runs):
    keys = "create_environment.info_keys = {'is_success': (), 'heat': (2,)}"
    settings = {"num_env_steps": 100, "evaluate": True, "num_eval_episodes": 4}
    run = runs.train(env_line("Gripper"), keys, env={"episode": 5}, **settings).finish()
    expected = {"is_success": 0.5, "heat_0": 40, "heat_1": 60}
    assert run.summary["info"] == run.summary["eval_info"] == expected
    drawn = curves_of(run.root_dir)
    assert drawn["info/is_success/episode_end"][-1] == drawn["eval_info/is_success/episode_end"][-1] == 0.5
    assert {*drawn["info/heat_1/step_mean"], *drawn["eval_info/heat_1/step_mean"]} == {60}
    assert "info: is_success" in report_page(run.root_dir, runs.folder)
    assert "no effect" not in run.output and "so far" not in run.output


def test_a_task_without_episodes_gets_a_curve_and_idle_settings_a_warning(runs):
    lines = ["create_environment.info_keys = ['agee']", "SacAlgorithm.gamma = 0.9", "WallClock.dt = 0.1"]
    settings = {"unroll_swap_between_episodes": True, "eval_interval": 5, "summary_interval": 10**9}
    settings["image_shift"] = 0.1
    run = runs.train(*lines, env={"episode": 10**9}, num_env_steps=50, **settings).finish()
    assert curves_of(run.root_dir)["reward/step_mean"] == [pytest.approx(run.log.actions().mean())]
    assert "Reward per step" in report_page(run.root_dir, runs.folder)
    for warning in [
        "SacAlgorithm.gamma has no effect",
        "WallClock.dt has no effect",
        "eval_interval has no effect without evaluate",
        "image_shift has no effect",
        "unroll_swap_between_episodes keeps the first weights",
        "info_keys has 'agee'",
    ]:
        assert run.output.count(warning) == 1


def test_the_example_logs_each_episode_and_stops_at_its_target(runs):
    settings = ["StopAtReturn.target=-5000", "TrainerConfig.unroll_step_interval=0.002"]
    flags = [f"--conf_param={each}" for each in (*settings, "TrainerConfig.compile_updates=False")]
    summary = runs.command(f"--conf={EXAMPLE}", "--root_dir=root", *flags).finish().summary
    lines = list(csv.reader((runs.root_dir / "episodes.csv").read_text().splitlines()))
    assert summary["status"] == "done" and 0 < summary["episodes"] == len(lines) < 100
    assert sum(float(line[2]) for line in lines[-10:]) / len(lines[-10:]) == pytest.approx(
        summary["mean_return"]
    )
