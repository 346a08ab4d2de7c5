from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

from fake_policies import Constant
from fakes import Plant
from internal.core import Layout
from internal.unroll import UnrollSpec, start_sync

from alf_async.training.observers import evaluation


def evaluate(monkeypatch, episode):
    monkeypatch.setattr(evaluation, "_LONGEST_EPISODE", 50)
    results = []
    spec = UnrollSpec(lambda: Plant(episode=episode), Constant)
    evaluator = evaluation.SeparateEvaluator(results.append, spec, seed=0, cores=[0])
    evaluator.run = run = Mock(config=Mock(num_eval_episodes=3), counters=Mock(env_steps=0))
    run.unroller.policies, run.monitor.motors, plant = {}, {}, Plant()
    run.unroller.layout, run.unroller.options = (
        Layout(plant.observation_space, plant.action_space),
        spec.options,
    )
    run.config.eval_level_seeds = None
    run.control.is_stopping, run.control.signals.received = False, None
    with ExitStack() as opened:
        run.session.open_helper = lambda _, spec: opened.enter_context(start_sync(spec).wait_until_open())
        evaluator.on_start()
        for action in (1, 2):
            run.agent = SimpleNamespace(policy=Constant(action), acts_by_learning=True)
            evaluator.on_end(Mock(failures=[], interruption=None))
    assert run.monitor.motors["greedy"]["entries"]["action[0]"]["mean_size"] == 2
    return results[-1]


def test_every_episode_is_played_by_the_weights_under_evaluation(monkeypatch):
    assert evaluate(monkeypatch, episode=5).returns == [10, 10, 10]


def test_an_endless_episode_is_cut_short_with_a_warning(monkeypatch, caplog):
    assert evaluate(monkeypatch, episode=10**9).lengths == [50]
    assert "TimeLimit" in caplog.text
