"""The floor: its judgement on made-up scores, and what reaches the motor in real runs."""

import sys

import numpy as np
import pytest
from commands import call, export_policy

from alf_async import AlfError
from alf_async.training.agent.floor import Floor


def judged(truth, seed, scores=150, noise=1.0):
    """Returns the floor, and its ceiling after each score. `truth` gives the base's level and the effect."""
    random, floor, ceilings = np.random.default_rng(seed), Floor(), []
    for at in range(scores):
        (level, effect), share = truth(at), floor.ceiling * (at >= 5 and at % 20 != 19)
        floor.add(level + share * effect + noise * random.normal(), is_base=not share, share=1.0)
        ceilings.append(floor.ceiling)
    return floor, np.array(ceilings)


@pytest.mark.parametrize("jump", [0, -20, 20])
def test_a_correction_that_helps_is_seldom_cut_even_if_the_plant_changes_under_both(jump):
    cuts = [judged(lambda at: (jump * (at > 70), 1), seed)[0].cuts for seed in range(20)]
    assert sum(cuts) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_a_sudden_harm_is_cut_at_once_and_the_correction_comes_back_when_it_helps_again(seed):
    floor, ceilings = judged(lambda at: (0, -20 if 40 <= at < 80 else 3), seed, scores=250)
    assert (
        ceilings[39] == 1
        and ceilings[40] == 0
        and ceilings[40:80].max() == 0.5
        and ceilings[40:80].mean() < 0.1
        and floor.ceiling == 1
    )


def test_one_bad_score_of_a_good_correction_is_no_reason_to_cut_it():
    floor, ceilings = judged(lambda at: (0, -20 if at == 30 else 3), seed=0)
    assert (
        ceilings[29:33].tolist() == [1, 0, 0, 0.5]
        and ceilings[33:].min() == 0.5 < ceilings[40]
        and floor.cuts == 0
    )


@pytest.mark.parametrize(("bad", "is_new"), [({60}, True), ({50, 60}, True), ({35, 60}, False), ({8}, False)])
def test_harm_is_new_only_after_a_long_record_without_its_like(bad, is_new):
    floor, _ = judged(lambda at: (0, -20 if at in bad else 3), seed=0, scores=max(bad) + 1)
    assert floor.suspects and floor.harm_is_new == is_new


def test_a_change_under_both_does_not_blind_it_to_a_harm_that_follows_at_once():
    _, ceilings = judged(lambda at: (-20 * (at >= 60), 3 if at < 63 else -200), seed=0, scores=66)
    assert ceilings[60:64].tolist() == [0, 0, 1, 0]


def test_a_base_that_has_become_the_better_one_is_noticed_at_its_next_turn():
    assert judged(lambda at: (0, 1) if at < 50 else (20, -19), seed=0)[1][58:61].tolist() == [1, 0, 0]


@pytest.mark.parametrize("glitch", [1e4, -1e4, 1e12])
def test_a_glitch_in_a_score_of_the_base_does_not_blind_it(glitch):
    floor, _ = judged(lambda at: (100 + glitch * (at == 2), 0 if at < 10 else -100), seed=0, scores=40)
    assert floor.ceiling < 0.1


def test_exploring_may_cost_a_little_even_without_noise():
    assert judged(lambda at: (100, -2), seed=0, noise=0)[0].cuts == 0
    assert judged(lambda at: (100, -5), seed=0, noise=0)[0].cuts > 0


def train(runs, *lines, env=None, **settings):
    """The correction is always its largest, so that each command shows the share in force."""
    (log := runs.folder / "motor").write_text("")
    conf = [
        "import training.safeguards.ledge",
        "create_environment.env_name = None",
        "create_environment.env_factory = @Drive",
        f"create_environment.env_kwargs = { {'log': str(log), **(env or {})} }",
        "TrainerConfig.algorithm_ctor = @Pushing",
        "TrainerConfig.base_policy = @stand_still",
    ]
    usual = {
        "async_unroll": False,
        "unroll_step_interval": 0,
        "unroll_length": 5,
        "num_updates_per_train_iter": 5,
    }
    usual |= {"residual_scale": 1.0, "residual_phase_in_steps": 200, "compile_updates": False}
    run = runs.train(*conf, *lines, **usual | settings).finish()
    run.commands = np.loadtxt(log)
    return run


def test_the_base_gets_a_twentieth_of_the_steps_in_whole_episodes(runs):
    run = train(runs, num_env_steps=7000)
    episodes = run.commands[1000:].reshape(-1, 100)
    assert set(episodes.mean(1)) == {0, 1} and (episodes.mean(1) == 0).sum() == 3
    assert run.summary["residual_cuts"] == 0 and run.summary["residual_share"] == 1


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("episode", [100, 7, 10**9])
def test_a_correction_that_turns_harmful_is_taken_off_the_plant(runs, episode, envs):
    env, count = (
        {"episode": episode, "changes_at": 1500},
        f"create_environment.num_parallel_environments = {envs}",
    )
    run = train(runs, count, env=env, num_env_steps=3500 * envs)
    commands = run.commands.reshape(-1, envs)  # A score may straddle the change, and the next one shows it.
    assert commands[1000:1500].mean() > 0.7 and commands[1750:].max() <= 0.5 and commands[2500:].mean() < 0.1
    assert "The correction shrinks to 25% of its size" in run.output and run.summary["residual_share"] < 0.1


@pytest.mark.parametrize(
    ("line", "gain"),
    [
        ("TrainerConfig.info_limits = {'absent': (0, 1)}", -30),
        ("TrainerConfig.reward_function = @the_less_the_better", 1),
        ("TrainerConfig.unroll_parameter_update_period = 190", -1),
    ],
)
def test_other_settings_do_not_keep_it_from_cutting(runs, line, gain):
    run = train(runs, line, env={"gain": gain}, num_env_steps=2500)
    assert run.commands.any() and (run.commands > 0.5).sum() < 300
    assert (
        run.summary["residual_cuts"] or run.commands.max() < 0.05
    )  # Without noise, it acts at the first loss.


def test_a_gross_harm_does_not_get_to_finish_its_episode(runs):
    run = train(runs, env={"episode": 500, "changes_at": 4000, "later": -50}, num_env_steps=4500)
    assert run.commands[3000:4000].max() == 1 and 0 < (run.commands[4000:] > 0).sum() < 50


def test_a_harm_in_some_short_episodes_counts_in_full(runs):
    run = train(runs, env={"episode": 20, "changes_at": 1500, "later": -20, "every": 5}, num_env_steps=3500)
    assert run.commands[1000:1500].mean() > 0.7 and run.commands[2500:].mean() < 0.1


def test_after_a_dip_that_the_base_shares_xqc_goes_on_with_the_same_correction(runs):
    lines = ["TrainerConfig.algorithm_ctor = @XqcAlgorithm", "XqcAlgorithm.gamma = 0.5"]
    lines += ["create_environment.env_factory = @Peak"]
    run = train(runs, *lines, num_env_steps=4800, compile_updates=True, residual_phase_in_steps=None)
    assert "not shown to be worse" in run.output.split("may do worse")[-1]
    assert run.commands[-300:].max() > 0.05 and run.commands[4000:].reshape(-1, 100).mean(1).max() < 0.2


def test_xqc_learns_the_opposite_correction_once_the_plant_has_changed(runs):
    lines = ["TrainerConfig.algorithm_ctor = @XqcAlgorithm", "XqcAlgorithm.gamma = 0.5"]
    settings = {"num_env_steps": 7000, "compile_updates": True, "residual_phase_in_steps": None}
    run = train(runs, *lines, env={"changes_at": 4000}, **settings)
    assert run.commands[3000:4000].mean() > 0.7 and run.commands[-500:].mean() < -0.5
    assert "the plant may have changed" in run.output and "collapsed" not in run.output
    assert f"roll back to {next(runs.root_dir.glob('checkpoints/kept-*.pt'))}" in run.output


def test_a_run_that_ends_on_a_suspicion_says_so_and_the_resume_settles_it(runs):
    first = train(runs, env={"changes_at": 1400}, num_env_steps=1550)
    assert "under suspicion" in first.output and not (runs.root_dir / "checkpoints/best.pt").exists()
    assert train(runs, num_env_steps=2500).commands[-100:].max() == 1


def test_a_cut_outlasts_a_resume_and_the_correction_grows_back_once_it_helps(runs):
    first = train(runs, env={"gain": -1}, num_env_steps=2800)
    assert "is withdrawn" in first.output
    assert "floor is NOT in the file" in export_policy(runs.root_dir, runs.folder / "policy.pt2")
    second = train(runs, num_env_steps=7000)
    assert second.commands[:100].max() < 0.1 and second.commands[-100:].max() == 1
    assert "earned its whole size again" in second.output


def test_it_holds_in_play_on_a_plant_that_has_changed(runs):
    train(runs, num_env_steps=1500)
    (log := runs.folder / "motor").write_text("")
    changed = f"--conf_param=create_environment.env_kwargs = { {'log': str(log), 'changes_at': 100} }"
    flags = [f"--root_dir={runs.root_dir}", "--num_episodes=10", "--rate=500", changed]
    played = runs.start([sys.executable, "-m", "alf_async.play", *flags]).finish()
    commands = np.loadtxt(log)
    assert commands[:200].min() == 1 and commands[-100:].max() <= 0.25 and "shrinks to 25%" in played.output


def test_a_player_does_not_roll_back_to_a_correction_of_another_base(runs):
    train(runs, num_env_steps=1000)
    (log := runs.folder / "motor").write_text("")
    flags = [f"--root_dir={runs.root_dir}", "--rate=200", "--conf_param=TrainerConfig.base_policy=@back_off"]
    player = runs.start([sys.executable, "-m", "alf_async.play", *flags])
    player.wait_for(log.read_text, "a step")
    with pytest.raises(AlfError, match="learned for another base_policy"):
        call("control", "rollback", root_dir=runs.root_dir, to=1000)
    call("control", "stop", root_dir=runs.root_dir)
    assert set(np.loadtxt(log, ndmin=1)) == {-0.5}


def test_without_it_the_correction_stays_and_a_scale_of_0_leaves_nothing_phased_in(runs):
    assert train(runs, env={"gain": -1}, num_env_steps=3000, residual_floor=False).commands[1000:].min() == 1
    alone = train(runs, num_env_steps=3100, residual_scale=0)
    assert not alone.commands.any() and "the base acts alone" in alone.output
    assert train(runs, num_env_steps=3150).commands.max() < 0.3
