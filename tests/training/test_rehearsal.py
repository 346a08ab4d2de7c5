"""The wall-clock and delayed plants under the unroller, and their confs."""

import pytest
import torch
from envs.tape import DT, Tape
from fakes import FakeClock
from internal.training import build_agent, learner_for, load_run_conf
from unrollers import SyncUnroller

from alf_async import AlgStep, Policy
from alf_async.envs.delay import ActionDelay
from alf_async.envs.wall_clock import WallClock


class NextNumber(Policy):
    def rollout_step(self, time_step, state):
        return AlgStep(time_step.observation.long() + 1)


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda tape, clock: WallClock(tape, clock=clock), [1, 2, 3, 4, 5]),
        (lambda tape, clock: WallClock(ActionDelay(tape, 2), clock=clock), [0, 0, 1, 2, 3]),
        (lambda tape, clock: ActionDelay(WallClock(tape, clock=clock), 2), [0, 0, 1, 2, 3]),
    ],
)
def test_a_punctual_unroller_adds_no_delay_and_skips_no_step(wrap, expected):
    clock, tape = FakeClock(), Tape(length=5)
    options = {"clock": clock, "step_interval": DT, "max_env_steps": 15}
    with SyncUnroller(lambda: wrap(tape, clock), lambda *_: NextNumber(), **options) as unroller:
        unroller.update_parameter(NextNumber())
        rows = unroller.gather_unroll_results(18, 18).rows
    assert rows["observation"].tolist() == [0, 1, 2, 3, 4, 5] * 3
    assert tape.actions == expected


def test_the_wall_clock_conf_runs_its_plant_at_the_unrollers_rate():
    conf = load_run_conf("sac_pendulum_wall_clock", ["PERIOD=0.05"])
    env = conf.open_env()
    assert isinstance(env, WallClock) and env.dt == conf.trainer.unroll_step_interval == 0.05


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [
            "create_environment.env_name='CartPole-v1'",
            "TrainerConfig.data_transformer_ctor=[@FrameStacker, @own/ActionHistory, @ObservationNormalizer]",
        ],
    ],
)
def test_the_delayed_conf_learns_from_the_actions_that_are_on_their_way(overrides, monkeypatch):
    conf = load_run_conf("sac_pendulum_delayed", ["TrainerConfig.initial_collect_steps=10", *overrides])
    with SyncUnroller(conf.open_env, conf.spec().policy_factory, seed=0) as unroller:
        layout = unroller.layout
        agent = build_agent(conf.trainer, layout.observation_space, layout.action_space, 1)
        unroller.update_parameter(agent.policy)
        rows = unroller.gather_unroll_results(60, 60).rows
    learner = learner_for(agent, conf.trainer, layout)
    learner.add(rows)
    batches, update = [], agent.algorithm.update
    monkeypatch.setattr(agent.algorithm, "update", lambda batch: batches.append(batch) or update(batch))
    assert all(torch.isfinite(value) for value in next(learner.train(1)).values())

    expected = {}  # from a history to the actions that followed it
    for row, action in zip(rows, rows["action"].ravel().tolist(), strict=True):
        if row["episode_length"] == 0:
            history = (0, 0, 0)
        expected.setdefault(history, set()).add(action)
        history = (*history[1:], action)
    histories, actions = batches[0].observation["action_history"].tolist(), batches[0].action.ravel().tolist()
    assert all(action in expected[tuple(seen)] for seen, action in zip(histories, actions, strict=True))
