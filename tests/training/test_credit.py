"""A policy is credited only with what it did, and an untrained one does not pass for trained."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from folders import FIXTURES
from hypothesis import given
from hypothesis import strategies as st
from internal.config import TrainerConfig
from internal.saved import Counters, RunState
from internal.tools import score_of
from run_files import amend_checkpoint, checkpoint_paths, newest_checkpoint
from training.head_start.cues import build, controller, episodes, layout_of

from alf_async.algorithms import Progress, SacAlgorithm
from alf_async.training.credit import EpisodeFollower, credited_info, credited_return
from alf_async.training.monitor import Monitor

LAYOUT = layout_of(info=["is_success"])


def played(rewards, helped):
    """Both are [episodes, steps]."""
    rows = episodes(LAYOUT, len(rewards), length=len(rewards[0]))
    table = rows.reshape(len(rewards), -1)
    table["reward"][:, 1:], table["intervened"][:, 1:] = rewards, helped
    table["episode_return"] = table["reward"].cumsum(1)
    table["env_info/is_success"] = table["episode_return"] > 0
    return rows


def credit(rows, pieces=1):
    follower = EpisodeFollower()
    return [each for part in np.array_split(rows, pieces) for each in follower.ended(part).values()]


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([-1, 1]))
def test_however_well_a_person_does_the_policy_gets_no_more_than_it_earned_alone(seed, pieces, sign):
    random = np.random.default_rng(seed)
    rewards, helped = sign * random.integers(9, size=(5, 3)), random.random((5, 3)) < 0.4
    alone = rewards.sum(1)[~helped.any(1)]
    score = credited_return(credit(played(np.where(helped, 100, rewards), helped), pieces))
    assert score <= alone.mean() + 1e-9 if len(alone) else score is None
    assert credited_return(credit(played(rewards, False), pieces)) == pytest.approx(rewards.sum(1).mean())


def test_a_policy_that_is_helped_whenever_it_would_fail_is_not_flattered():
    assert credited_return(credit(played([[0, 1]] * 4, [[0, 0]] + [[0, 1]] * 3))) == 0.25


def test_a_persons_success_is_not_the_policys():
    ended = credit(played([[0, 0], [0, 1]], [[0, 0], [0, 1]]))
    assert credited_info(ended) == {"is_success": 0}


@pytest.mark.parametrize("base", [None, controller])
def test_neither_the_warm_up_nor_the_base_alone_counts(base):
    settings = {"base_policy": base, "base_episodes": 0, "residual_phase_in_steps": 10} if base else {}
    agent, learner = build(SacAlgorithm, layout_of(has_base=bool(base)), **settings)
    unroller, counters = Mock(policies={}, options=Mock(is_real_time=False)), Counters(0)
    monitor = Monitor(TrainerConfig(**settings), counters, unroller, learner)
    for version in (1, 2, 3):
        agent.set_progress(0, Progress(version, version - 1, 0.0))
        monitor.note_weights(version, agent)
    rows = played([[1], [2], [3]], False)
    rows["policy_version"] = [1, 2, 2, 3, 3, 3]
    monitor.count(rows)
    assert [each["return"] for each in counters.own_episodes] == ([3] if base else [2, 3])
    assert counters.mean_return == 2


def command(runs, name, *flags):
    return runs.start([sys.executable, "-m", f"alf_async.{name}", *map(str, flags)])


def test_play_says_which_returns_a_person_had_a_part_in(runs):
    (runs.folder / "person.py").write_text(
        "import gymnasium as gym, alf_async as alf\n"
        "@alf.configurable\n"
        "class HelpsOnce(gym.Wrapper):\n"
        "    infos = iter([{'intervene_action': [0.0]}])\n"
        "    def step(self, action):\n"
        "        return *self.env.step(action)[:4], next(self.infos, {})\n"
    )
    flags = ["--conf_param=import person", "--conf_param=create_environment.wrappers=[@HelpsOnce]"]
    root = shutil.copytree(FIXTURES / "runs_v1/sac", runs.root_dir)
    output = command(runs, "play", f"--root_dir={root}", "--num_episodes=2", *flags).finish().output
    helped, alone, mean = (line for line in output.splitlines() if line.startswith(("Episode ", "Mean ")))
    assert helped.endswith("; a person took over") and "person" not in alone
    assert mean.endswith("; a person took over in 1")


def test_a_sweep_scores_what_is_credited():
    plain = {"mean_return": 9, "info": {"wins": 1}}
    assert score_of(SimpleNamespace(state="done", summary=plain), "mean_return", None) == 9
    run = SimpleNamespace(state="done", summary=plain | {"credited": {"mean_return": 2, "info": {}}})
    assert (score_of(run, "mean_return", None), score_of(run, "mean_return", "wins")) == (2, None)


@pytest.mark.parametrize("was_helped", [False, True])
def test_an_earlier_releases_best_return_stands_unless_a_person_may_have_earned_it(tmp_path, was_helped):
    root = Path(shutil.copytree(FIXTURES / "runs_v1/sac", tmp_path / "run"))
    shutil.copy(max(checkpoint_paths(root).values()), root / "checkpoints/best.pt")
    rows = np.load(path := min(root.glob("experience/*.npy")))
    rows["intervened"][1] = was_helped
    np.save(path, rows)
    best = RunState(root, TrainerConfig()).counters.best_checkpoint_return
    assert (best is None) == was_helped


def test_a_checkpoint_from_before_its_pretraining_passes_for_trained_nowhere(runs):
    root = shutil.copytree(FIXTURES / "runs_v1/sac", runs.folder / "stored")
    amend_checkpoint(root, counters=newest_checkpoint(root)["counters"] | {"updates": 0}, has_head_start=True)
    play = ["play", f"--root_dir={root}", "--num_episodes=1"]
    for words in (
        play,
        ["export", play[1], "--policy_file=a.pt2"],
        ["match", FIXTURES / "self_play_v1", root],
    ):
        assert "holds an untrained policy" in command(runs, *words).finish(2).output
    assert "learned nothing" in runs.train(init_from=str(root)).finish(2).output
    picked = command(runs, *play, f"--checkpoint_step={max(checkpoint_paths(root))}")
    assert "is untrained" in picked.finish().output
