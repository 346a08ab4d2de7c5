"""Runs that a release has written must open, whole, in every later one. Never write these fixtures again."""

import json
import shutil

import numpy as np
import pytest
import torch
from folders import FIXTURES
from internal.core import leaves, map_nest
from internal.saved import RunState, StoredExperience, open_run
from internal.training import learner_for

from alf_async import StepType

RUNS = FIXTURES / "runs_v1"
XQC = RUNS.with_name("xqc_v1")  # it has constant, growing and rare readings, and three kinds of picture
# What the release that wrote each run found in it.
EXPECTED = json.loads((RUNS / "expected.json").read_text())


def reopen(root_dir):
    run = open_run(root_dir)
    config, layout = run.run_conf.trainer, StoredExperience(root_dir).layout()
    agent = run.agent(layout.observation_space, layout.action_space).requires_grad_(True)
    learner = learner_for(agent, config, layout, sources=2)
    state = RunState(root_dir, config)
    state.restore(agent, learner, layout, run.run_conf.options())
    [rows] = StoredExperience(root_dir).segments()
    state.refill_replay()
    time_step = map_nest(lambda column: torch.tensor(np.array(column)), layout.time_step(rows[:3]))
    with torch.no_grad():
        actions = agent.policy.predict_step(time_step, agent.policy.initial_state(3)).output
    moments = [each.state_dict()["state"] for each in agent.algorithm.optimizers.values()]
    return {
        "env_steps": state.counters.env_steps,
        "updates": state.counters.updates,
        "replay_steps": learner.replay_steps,
        "rows": len(rows),
        "sum_of_observations": float(rows["observation"].sum(dtype=np.float64)),
        "sum_of_rewards": float(rows["reward"].sum(dtype=np.float64)),
        "sum_of_moments": sum(float(each.abs().sum()) for each in leaves(tuple(moments))),
        **{f"greedy_action_{index}": action.item() for index, action in enumerate(actions)},
    }


@pytest.mark.parametrize("name", ["sac", "td3", "dqn", "ppo"])
def test_conf_checkpoint_and_experience_hold_what_they_did(name):
    assert reopen(RUNS / name) == pytest.approx(EXPECTED[name], rel=1e-4, abs=1e-6)


def test_a_stored_run_resumes(runs):
    shutil.copytree(RUNS / "sac", runs.root_dir)
    conf = runs.root_dir / "conf_001/sac.gin"
    more = "--conf_param=TrainerConfig.num_env_steps=45"
    summary = runs.command(f"--conf={conf}", f"--root_dir={runs.root_dir}", more).finish().summary
    assert (summary["env_steps"], summary["replay_steps"]) == (45, 45)
    assert summary["updates"] > EXPECTED["sac"]["updates"]
    assert summary.keys() >= json.loads((RUNS / "sac/summary.json").read_text()).keys()


def greedy_actions(root_dir, change=lambda rows: None):
    """For the readings that the XQC run was trained on."""
    layout, [rows] = StoredExperience(XQC).layout(), StoredExperience(XQC).segments()
    rows = rows[rows["step_type"] != StepType.LAST]
    change(rows)
    policy = open_run(root_dir).agent(layout.observation_space, layout.action_space).policy.eval()
    time_step = map_nest(lambda column: torch.tensor(np.array(column)), layout.time_step(rows))
    return policy.predict_step(time_step, policy.initial_state(len(rows))).output.flatten().tolist()


def test_a_stored_xqc_run_acts_as_it_did_before_and_after_a_resume(runs):
    expected = json.loads((XQC / "greedy_actions.json").read_text())
    assert greedy_actions(XQC) == pytest.approx(expected, abs=1e-5)

    shutil.copytree(XQC, runs.root_dir)
    flags = f"--conf={runs.root_dir / 'conf_001/xqc.py'}", f"--root_dir={runs.root_dir}"
    summary = runs.command(*flags, "--conf_param=TrainerConfig.num_env_steps=42").finish().summary
    assert (summary["env_steps"], summary["replay_steps"]) == (42, 42)
    assert summary["updates"] > json.loads((XQC / "summary.json").read_text())["updates"]
    assert greedy_actions(runs.root_dir) == pytest.approx(expected, abs=0.1)


def test_a_stored_xqc_run_ignores_the_readings_that_were_constant():
    def on_another_day(rows):
        rows["observation/state"][:, 1:3] += [-0.01, 0.3]

    assert greedy_actions(XQC, on_another_day) == greedy_actions(XQC)
