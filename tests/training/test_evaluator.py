"""Evaluation on an env of its own."""

from run_files import curves_of

EVALUATED = {"evaluate": True, "num_eval_episodes": 3, "async_unroll": False, "unroll_step_interval": 0}


def test_every_episode_is_played_by_the_weights_under_evaluation(runs):
    run = runs.train(env={"episode": 5}, eval_interval=20, num_env_steps=200, **EVALUATED).finish()
    curves = curves_of(runs.root_dir)
    assert len({*curves["eval_return/min"]}) > 1
    assert curves["eval_return/min"] == curves["eval_return/max"]
    assert run.summary["eval_return"] == 5 * run.summary["updates"]
    assert run.summary["motors"]["greedy"]["entries"]["action[0]"]["mean_size"] == run.summary["updates"]


def test_an_endless_episode_is_cut_short_with_a_warning(runs):
    (runs.folder / "impatient.py").write_text(
        "from alf_async.training.observers import evaluation\nevaluation._LONGEST_EPISODE = 50\n"
    )
    run = runs.train("import impatient", env={"episode": 10**9}, num_env_steps=20, **EVALUATED).finish()
    assert curves_of(runs.root_dir)["eval_length/max"][-1] == 50
    assert "TimeLimit" in run.output
