"""The way back, on live runs whose action counts their updates."""

import sys
import time

import numpy as np
import pytest
import torch
from commands import call
from run_files import newest_checkpoint, stored_steps, write_checkpoint

from alf_async import AlfError, ConfError


def control(runs, *words, **flags):
    return call("control", *words, root_dir=runs.root_dir, **flags)


def keep(runs):
    """Returns the file, and the action of its policy."""
    [path] = (word.rstrip(".") for word in control(runs, "checkpoint").split() if ".pt" in word)
    return path, torch.load(path, weights_only=True)["agent"]["algorithm.policy.count"].item()


@pytest.mark.parametrize("is_async", [True, False])
def test_a_kept_checkpoint_outlasts_the_others_and_acts_again_on_the_open_env(runs, is_async):
    run = runs.train(async_unroll=is_async, checkpoint_interval=0.1, num_checkpoints=1).wait_for_steps(50)
    path, action = keep(runs)
    run.wait_for(lambda: run.log.actions()[-1] > action + 400, "learning")
    assert "The policy is back to how it was" in control(runs, "rollback", to=path)
    run.wait_for_steps(run.steps + 20)
    control(runs, "stop")
    actions, summary = run.finish().log.actions(), run.summary
    [fall] = np.flatnonzero(np.diff(actions) < 0)
    assert action <= actions[fall + 1] < action + 100 and summary["rollbacks"] == 1
    assert run.log.events().count("open") == run.log.events().count("safe_stop") == 1
    assert summary["replay_steps"] == stored_steps(runs.root_dir) == run.steps


def test_during_a_pause_it_takes_effect_before_the_plant_moves_and_a_kill_does_not_undo_it(runs):
    run = runs.train(max_updates_per_env_step=0.5).wait_for_steps(50)
    path, action = keep(runs)
    run.wait_for(lambda: run.log.actions()[-1] > action + 50, "learning")
    control(runs, "pause")
    time.sleep(0.5)
    assert len({keep(runs)[0] for _ in range(2)}) == 2
    control(runs, "rollback", to=path)
    assert newest_checkpoint(runs.root_dir)["agent"]["algorithm.policy.count"] == action
    steps = run.steps
    control(runs, "resume")
    assert run.wait_for_steps(steps + 1).log.actions()[steps] == action


def test_an_age_and_the_best(runs):
    run = runs.train("CountingAlgorithm.size = 2", checkpoint_interval=1000).wait_for_steps(100)
    run.wait_for(lambda: run.summary["credited"]["mean_return"] is not None, "a credited episode")
    _, best = keep(runs)
    time.sleep(7)
    asked_at = time.monotonic()
    control(runs, "rollback", to="1.5s")
    control(runs, "rollback", to="best")
    run.wait_for_steps(run.steps + 20)
    actions, times = run.log.actions(), run.log.times()
    first, second = actions[np.flatnonzero(np.diff(actions) < 0) + 1]
    assert best <= second < best + 100 < first < actions[times.searchsorted(asked_at - 1)] + 100


def test_what_cannot_be_gone_back_to_is_refused_and_the_run_goes_on(runs):
    run = runs.train().wait_for_steps(50)
    state = torch.load(keep(runs)[0], weights_only=True)
    (runs.folder / "damaged.pt").write_text("no checkpoint")
    write_checkpoint(
        runs.folder / "other.pt", state | {"agent": {**state["agent"], "algorithm.ballast": torch.zeros(2)}}
    )
    for name, limits in {"gentle": {"max_action_change": 0.1}, "filtered": {"has_filter": True}}.items():
        write_checkpoint(runs.folder / f"{name}.pt", state | {"limits": state["limits"] | limits})
    refusals = {
        "damaged": "is damaged",
        "other": "do not fit",
        "gentle": "tighter limits",
        "filtered": "action_filter",
    }
    for name, cause in refusals.items():
        with pytest.raises(AlfError, match=f"(?s)No rollback.*{cause}"):
            control(runs, "rollback", to=runs.folder / f"{name}.pt")
    with pytest.raises(AlfError, match="Nothing that old is kept"):
        control(runs, "rollback", to="5m")
    for to in ("5", "yesterday", "-5m", runs.folder / "missing.pt"):
        with pytest.raises(ConfError, match="an age such as"):
            control(runs, "rollback", to=to)
    assert np.diff(run.wait_for_steps(run.steps + 10).log.actions()).min() >= 0


def test_xqc_stays_compiled_and_learns_on(runs):
    lines = ["TrainerConfig.algorithm_ctor = @XqcAlgorithm", "create_environment.safe_action = 0"]
    run = runs.train(*lines).wait_for_steps(100)
    path = control(runs, "checkpoint").split()[1].rstrip(".")
    for _ in range(3):
        control(runs, "rollback", to=path)
        run.wait_for_steps(run.steps + 100)
    control(runs, "stop")
    assert "are compiled" in run.finish().output and "not compiled" not in run.output
    then, now = (
        each["agent"]["algorithm.actor.0.weight"]
        for each in (torch.load(path), newest_checkpoint(runs.root_dir))
    )
    assert not torch.equal(then, now)


def test_a_player_goes_back_too_and_plays_a_kept_checkpoint_by_its_step(runs):
    run = runs.train(checkpoint_interval=0.1, num_checkpoints=1).wait_for_steps(50)
    path, action = keep(runs)
    run.wait_for(lambda: run.log.actions()[-1] > action + 100, "learning")
    control(runs, "stop")
    steps, play = run.finish().steps, [sys.executable, "-m", "alf_async.play", f"--root_dir={runs.root_dir}"]
    player = runs.start([*play, "--num_episodes=1000"])
    player.wait_for(lambda: run.steps > steps, "a step")
    control(runs, "rollback", to=path)
    player.wait_for(lambda: run.log.actions()[-1] == action, "the earlier policy")
    control(runs, "stop")
    steps = player.finish() and run.steps
    runs.start([*play, "--num_episodes=1", f"--checkpoint_step={int(path[-15:-3])}"]).finish()
    assert set(run.log.actions()[steps:]) == {action}
