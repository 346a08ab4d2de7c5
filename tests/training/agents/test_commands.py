"""Runs on a PettingZoo env, through the real commands."""

import re
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from commands import Runs, call, export_policy, report_page
from folders import FIXTURES
from run_files import amend_checkpoint, curves_of, newest_checkpoint
from teams import noted

from alf_async import ConfError
from alf_async.tools.play.tournament import Standings, _in_turns, wilson_interval

pytestmark = pytest.mark.system

STORED = FIXTURES / "self_play_v1"
STAYS = {"red_0": [(0, 6)], "red_1": [(1, 3), (4, 6)], "blue": [(0, 2)]}
CONF = """
import teams
create_environment.env_factory = @StoppableCrew
create_environment.env_kwargs = {kwargs}
TrainerConfig.algorithm_ctor = @{algorithm}
TrainerConfig.initial_collect_steps = 20
TrainerConfig.mini_batch_size = 8
TrainerConfig.random_seed = 1
{algorithm}.actor_hidden_sizes = (4,)
{algorithm}.critic_hidden_sizes = (4,)
"""


def train(runs, algorithm="SacAlgorithm", env=None, **settings):
    conf = CONF.format(algorithm=algorithm, kwargs={"stays": STAYS, "wide": ["blue"]} if env is None else env)
    conf += "".join(f"TrainerConfig.{name} = {value}\n" for name, value in settings.items())
    (runs.folder / "crew.gin").write_text(conf)
    return runs.command("--conf=crew.gin", f"--root_dir={runs.root_dir}")


def command(runs, name, *flags):
    return runs.start([sys.executable, "-m", f"alf_async.{name}", *map(str, flags)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("crew"))
    settings = {"evaluate": True, "num_eval_episodes": 2, "data_transformer_ctor": "@FrameStacker"}
    return train(runs, num_env_steps=120, record_interval=10, **settings).finish()


def test_each_policy_learns_from_its_own_agents_and_has_curves(trained, runs):
    assert (trained.summary["env_steps"], trained.summary["replay_steps"]) == (120, 20 * (6 + 4 + 2))
    assert set(trained.summary["policy_returns"]) == {"red", "blue"}
    assert re.search(r"Policies red \S+, blue \S+", trained.output)
    learner = newest_checkpoint(trained.root_dir)["learner"]
    assert learner["red"]["updates"] == trained.summary["updates"] > learner["blue"]["updates"] > 0
    curves = curves_of(trained.root_dir)
    for name, mean in trained.summary["policy_returns"].items():
        assert curves[f"policy_return/{name}"][-1] == pytest.approx(mean)
        assert curves[f"eval_policy_return/{name}"]
    assert len(list((trained.root_dir / "episodes").glob("*/*.mp4"))) == 3
    assert "Return of each policy" in report_page(trained.root_dir, runs.folder)


def test_collect_says_that_it_is_not_for_several_agents(runs):
    (runs.folder / "crew.gin").write_text(CONF.format(algorithm="SacAlgorithm", kwargs={"stays": STAYS}))
    refused = command(runs, "collect", "--conf=crew.gin", f"--root_dir={runs.root_dir}").finish(2)
    assert "alf_async.collect does not work with a PettingZoo env" in refused.output


def test_an_exported_policy_acts_as_play_does(trained, runs):
    log = runs.folder / "log"
    env = (
        f"--conf_param=create_environment.env_kwargs={ {'stays': STAYS, 'wide': ['blue'], 'log': str(log)} }"
    )
    played = command(runs, "play", f"--root_dir={trained.root_dir}", "--num_episodes=1", env).finish()
    bids = [each["blue"] for each in noted(log, "step")[:2]]
    assert float(re.search(r"over 1 episode; red \S+; blue (\S+)", played.output)[1]) == pytest.approx(
        sum(bids), 1e-4
    )

    export_policy(trained.root_dir, runs.folder / "blue.pt2", policy="blue")
    program = torch.export.load(runs.folder / "blue.pt2")
    state = program.example_inputs[0][1]
    for step, bid in enumerate(bids):
        action, state = program.module()(torch.tensor([step, 2.0, 7.0]), state)
        assert action[0].item() == pytest.approx(bid, abs=1e-3)
    with pytest.raises(ConfError, match="--policy which of the run's policies to export: red, blue"):
        export_policy(trained.root_dir, runs.folder / "any.pt2")


def test_a_dataset_holds_the_episodes_of_one_policys_agents(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    printed = call("export", root_dir=trained.root_dir, dataset_id="red-v0", policy="red")
    assert f"Wrote {20 * 3} episodes (0 cut short) with {20 * 10} steps" in printed


def test_another_run_gives_prior_data_and_a_start(trained, runs):
    source = repr(str(trained.root_dir))
    settings = {"prior_data": source, "init_from": source, "data_transformer_ctor": "@FrameStacker"}
    output = train(runs, num_env_steps=30, pretrain_updates=3, **settings).finish().output
    assert re.findall(r"Prior data: (\d+) steps", output) == ["200", "40"]
    assert "after 3 updates of pretraining" in output
    assert "not taken" not in output


def test_a_run_on_the_clock_is_stopped_safely_and_resumes_with_its_replay(runs):
    env = {"stays": STAYS, "wide": ["blue"], "log": str(log := runs.folder / "log")}
    settings = {"async_unroll": True, "unroll_step_interval": 0.005}
    run = train(runs, env=env, **settings).wait_for(lambda: len(noted(log)) > 100, "steps")
    before = run.signal(signal.SIGINT).finish(130).summary
    assert [event for event, _ in noted(log)[-2:]] == ["safe_stop", "close"]
    assert before["env_steps"] == len(noted(log, "step"))
    after = train(runs, env=env, num_env_steps=before["env_steps"] + 12, **settings).finish().summary
    assert after["replay_steps"] == before["replay_steps"] + 24 == sum(map(len, noted(log, "step")))

    names = {"red_0": "blue", "red_1": "blue", "blue": "red"}
    refused = train(runs, env=env, num_env_steps=10**6, agent_policies=names, **settings).finish(2)
    assert "agent_policies do not fit the run" in refused.output


def test_a_check_runs_on_a_stand_in(runs):
    (runs.folder / "crew.gin").write_text(CONF.format(algorithm="SacAlgorithm", kwargs={"log": "log"}))
    paced = [
        "--conf_param=TrainerConfig.unroll_step_interval=0.02",
        "--conf_param=TrainerConfig.async_unroll=True",
    ]
    run = command(runs, "check", "--conf=crew.gin", "--stand_in", "--seconds=2", *paced)
    assert run.process.wait(120) in (0, 1)  # a busy machine may not hold the rate
    assert "no verdict" not in run.output and "Traceback" not in run.output
    assert [event for event, _ in noted(runs.folder / "log")] == ["safe_stop", "close"]


SELF_PLAY = {"self_play_pool": 2, "self_play_interval": 50, "async_unroll": False, "unroll_length": 12}


def pool_of(root_dir):
    state = newest_checkpoint(root_dir)["agent"]
    biases = [value for key, value in state.items() if re.fullmatch(r"pool\.versions\..*\.bias", key)]
    return int(state["pool.added"]), np.split(torch.cat(biases).numpy(), 3)


def test_the_pool_of_a_stored_run_survives_a_resume(runs):
    """The fixture is this very run, at 130 steps."""
    shutil.copytree(STORED, runs.root_dir)
    added, before = pool_of(runs.root_dir)
    train(runs, "PpoAlgorithm", env={}, num_env_steps=180, **SELF_PLAY).finish()
    now, after = pool_of(runs.root_dir)
    assert (added, now) == (2, 3)
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [True, True, False]


def test_a_match_swaps_sides_and_counts_for_each_pair(runs):
    log, players = runs.folder / "log", ["teams:bid_high", "teams:bid_by_side", "teams:Rising"]
    flags = ["--num_episodes=3", f"--conf_param=create_environment.env_kwargs={ {'log': str(log)} }"]
    output = command(runs, "match", *players, STORED, "random", *flags, "--record_file=m.mp4").finish().output
    assert "teams:bid_high against teams:bid_by_side: 2 won, 0 drawn, 2 lost. It won 50.0%" in output
    assert "teams:bid_high against teams:Rising: 0 won, 4 drawn, 0 lost. No game was decided." in output
    assert re.search(r"teams:bid_high +[\d.]+%.* 0-4-0", output)
    steps = noted(log, "step")
    assert len(steps) == 10 * 4 * 5
    assert [steps[0], steps[5]] == [{"red_0": 2, "red_1": -5}, {"red_0": 5, "red_1": 2}]
    assert [event for event, _ in noted(log)[-2:]] == ["safe_stop", "close"]
    assert (runs.folder / "m.mp4").stat().st_size


def test_a_match_keeps_the_limit_of_its_second_player(runs):
    amend_checkpoint(shutil.copytree(STORED, runs.folder / "limited"), limits={"max_action_change": 0.25})
    first, log = shutil.copytree(STORED, runs.root_dir), runs.folder / "log"
    logged = f"--conf_param=create_environment.env_kwargs={ {'log': str(log)} }"
    command(runs, "match", first, runs.folder / "limited", "--num_episodes=2", logged).finish()
    commands = np.array([list(each.values()) for each in noted(log, "step")[:5]])
    assert np.abs(np.diff(commands, axis=0, prepend=0)).max() == pytest.approx(0.25)


def test_self_play_from_a_run_without_a_pool_begins_with_its_whole_policy(trained, runs):
    run = train(
        runs,
        init_from=repr(str(trained.root_dir)),
        self_play_pool=2,
        num_env_steps=6,
        data_transformer_ctor="@FrameStacker",
    )
    assert "warms up" not in run.finish().output
    assert newest_checkpoint(runs.root_dir)["has_head_start"]


def test_a_match_of_one_game_over_and_over_says_so(runs):
    checkpoint = next(STORED.glob("checkpoints/step-*.pt"))
    output = command(runs, "match", STORED, checkpoint, "--num_episodes=6").finish().output
    assert output.count("ended in the very same state") == 2


@pytest.mark.parametrize(
    ("players", "complaint"),
    [
        (["random"], "Name two players or more"),
        (["random", "random"], "One player must be a run"),
        ([STORED, "teams:bid_low"], "teams:bid_low cannot be imported"),
        ([STORED, "operator:add"], "cannot be called: missing a required argument"),
        ([STORED, STORED.parent / "runs_v1/dqn"], "was not trained on a PettingZoo env"),
    ],
)
def test_a_match_refuses_bad_players(runs, players, complaint):
    assert complaint in command(runs, "match", *players).finish(2).output


@pytest.mark.parametrize(
    ("agents", "sides"),
    [
        (["fox_0", "fox_1", "fox_2", "hen_0"], "[['fox_0', 'fox_1', 'fox_2'], ['hen_0']]"),
        (["x", "y", "z"], "[['a', 'b'], ['c']]"),
    ],
)
def test_sides_are_proposed_only_where_the_names_show_two(agents, sides):
    with pytest.raises(ConfError) as refusal:
        _in_turns(None, [(1, 2)], agents)
    assert f"agent_sides={sides}" in str(refusal.value)


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998), table I
    assert wilson_interval(20, 20) == pytest.approx((0.8389, 1), abs=1e-4)


def test_the_table_ranks_by_points():
    standings = Standings(["weak", "[strong]", "even"])
    for game in [(0, 1, 0, 1), (0, 2, 1, 1), (1, 2, 1, -1)]:
        standings.add(*game)
    rows = [line.split() for line in standings.text().splitlines()[5:8]]
    assert rows[0] == ["1", "[strong]", "100.0%", "1-0-0", "1-0-0"]
    assert rows[1] == ["2", "weak", "25.0%", "0-0-1", "0-1-0"]
