from types import SimpleNamespace

from fake_policies import Constant
from fakes import Plant

from alf_async.training import evaluator
from alf_async.unroll.sync_unroller import SyncUnroller


def evaluate(monkeypatch, episode):
    monkeypatch.setattr(evaluator, "AsyncUnroller", SyncUnroller)
    monkeypatch.setattr(evaluator, "_LONGEST_EPISODE", 50)
    arguments = {"env_factory": lambda: Plant(episode=episode), "policy_factory": Constant}
    separate = evaluator.SeparateEvaluator(arguments, episodes=3, cores=[0])
    with separate.unroller:
        for action in (1, 2):
            separate.start(SimpleNamespace(policy=Constant(action)), env_steps=0)
            while not (evaluation := separate.poll(timeout=1)):
                pass
    return evaluation


def test_every_episode_is_played_by_the_weights_under_evaluation(monkeypatch):
    assert evaluate(monkeypatch, episode=5).returns == [10, 10, 10]


def test_an_endless_episode_is_cut_short_with_a_warning(monkeypatch, caplog):
    assert evaluate(monkeypatch, episode=10**9).lengths == [50]
    assert "TimeLimit" in caplog.text
