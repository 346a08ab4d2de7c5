"""Another run as the start of this one, or as its base."""

import logging
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from internal.config import TrainerConfig, load_conf
from internal.core import PlantDescription
from internal.saved import RunState, TrainedBase, Transfer
from run_files import amend_checkpoint, checkpoint_paths, newest_checkpoint, write_checkpoint
from tools.export.export_support import BOX, IMAGE, VECTOR, Dice, save_run
from unrollers import SyncUnroller

from alf_async import AlgStep, ConfError, Policy, StepType, create_algorithm, get_config_value

ARM = spaces.Dict([("pose", VECTOR), ("eye", IMAGE), ("gear", spaces.Discrete(3))])


@pytest.fixture(autouse=True)
def messages(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("alf_async"), "propagate", True)
    caplog.set_level(logging.INFO, "alf_async")
    yield caplog
    (tmp_path / "empty.gin").touch()
    load_conf(tmp_path / "empty.gin")


def trained(root, algorithm, space=VECTOR, lines="", updates=9):
    _, agent = save_run(root, algorithm, space, BOX, lines)
    amend_checkpoint(root, counters=newest_checkpoint(root)["counters"] | {"updates": updates})
    return agent


def started_from(source, algorithm, space=VECTOR, lines=""):
    (conf := source.with_suffix(".gin")).write_text(
        f"TrainerConfig.algorithm_ctor = @{algorithm}Algorithm\n{lines}"
    )
    load_conf(conf)
    opened, agent = Transfer(str(source)), create_algorithm(space, BOX)
    return agent, opened.fill(agent, PlantDescription(space, BOX))


def greedy_rows(policy, space, **options):
    with SyncUnroller(lambda: Dice(space, BOX), lambda: policy, greedy=True, **options) as unroller:
        unroller.update_parameter(policy)
        return unroller.gather_unroll_results(12).rows


def chain(*names):
    return f"TrainerConfig.data_transformer_ctor = [{', '.join(f'@{name}' for name in names)}]\n"


@pytest.mark.parametrize(
    ("algorithm", "space", "before", "after"),
    [
        ("Xqc", VECTOR, "", chain("ActionHistory")),
        ("Xqc", ARM, "", chain("ActionHistory")),
        ("Sac", IMAGE, "", chain("ActionHistory")),
        ("Sac", VECTOR, chain("ObservationNormalizer"), chain("ActionHistory", "ObservationNormalizer")),
        (
            "Td3",
            VECTOR,
            chain("RewardNormalizer"),
            chain("FrameStacker", "RewardNormalizer", "ActionHistory"),
        ),
        ("Xqc", VECTOR, chain("ActionHistory") + "ActionHistory.num_actions = 2", chain("ActionHistory")),
        ("Ppo", VECTOR, "", chain("ActionHistory")),
        ("Ppo", ARM, (lstm := "PpoAlgorithm.recurrent = 'lstm'\n"), lstm + chain("ActionHistory")),
    ],
)
def test_a_policy_that_is_shown_more_acts_as_it_did(algorithm, space, before, after, tmp_path):
    source = trained(tmp_path / "source", algorithm, space, before)
    agent, is_whole = started_from(tmp_path / "source", algorithm, space, after)
    expected, given = (greedy_rows(each.policy, space)["action"] for each in (source, agent))
    assert is_whole
    assert expected.std(0).min() > 0.01
    assert np.allclose(given, expected, atol=1e-4)


def test_the_critics_keep_their_values_too(tmp_path):
    source = trained(tmp_path / "source", "Sac").algorithm
    algorithm = started_from(tmp_path / "source", "Sac", lines=chain("ActionHistory"))[0].algorithm
    seen, history, action = torch.randn(4, 3), torch.randn(4, 8), torch.randn(4, 2)
    for name in ("critics", "target_critics"):
        expected = getattr(source, name)(torch.cat([seen, action], 1))
        assert torch.allclose(
            getattr(algorithm, name)(torch.cat([seen, history, action], 1)), expected, atol=1e-5
        )


def test_weights_follow_entries_that_change_places_and_a_lost_entry_is_told(tmp_path, messages):
    source = trained(tmp_path / "source", "Sac", spaces.Dict([("a", VECTOR), ("b", VECTOR), ("c", VECTOR)]))
    agent, _ = started_from(
        tmp_path / "source", "Sac", spaces.Dict([("b", VECTOR), ("d", VECTOR), ("a", VECTOR)])
    )
    a, b, _ = source.policy.actor[0].weight.chunk(3, 1)
    assert torch.equal(agent.policy.actor[0].weight, torch.cat([b, 0 * a, a], 1))
    assert "must do without all or part of: c." in messages.text
    assert "weights of 0 for: d." in messages.text


def test_what_does_not_fit_is_listed_and_counters_stay_behind(tmp_path, messages):
    source = trained(tmp_path / "source", "Xqc")
    source.algorithm.updates.count = 7
    source.policy.reach.fill_(1)
    amend_checkpoint(tmp_path / "source", agent=source.state_dict())
    agent, is_whole = started_from(
        tmp_path / "source", "Xqc", lines="XqcAlgorithm.critic_hidden_sizes = (128, 8)"
    )
    assert is_whole
    assert "algorithm.critics.hidden.1.weight: [2, 128, 128] there, [2, 128, 8] here" in messages.text
    assert agent.algorithm.updates.count == 0
    assert agent.policy.reach == 1
    agent, is_whole = started_from(
        tmp_path / "source", "Xqc", lines="XqcAlgorithm.actor_hidden_sizes = (128, 8)"
    )
    assert not is_whole
    assert agent.policy.reach < 0.5
    assert "warms up as one from scratch" in messages.text


def test_a_checkpoint_file_alone_will_do(tmp_path):
    source = trained(tmp_path / "source", "Sac")
    file = next((tmp_path / "source/checkpoints").glob("step*")).rename(tmp_path / "policy.pt")
    agent, _ = started_from(file, "Sac")
    assert all(map(torch.equal, agent.parameters(), source.parameters()))


@pytest.mark.parametrize(
    ("name", "algorithm", "words"),
    [
        ("nowhere", "Sac", "There is no"),
        ("idle", "Sac", "learned nothing"),
        ("source", "Ppo", "no network of"),
    ],
)
def test_a_source_that_gives_nothing_is_refused(name, algorithm, words, tmp_path):
    trained(tmp_path / "source", "Sac")
    trained(tmp_path / "idle", "Sac", updates=0)
    with pytest.raises(ConfError, match=f"init_from: .*{words}"):
        started_from(tmp_path / name, algorithm)


class Silent(Policy):
    def rollout_step(self, time_step, state):
        return AlgStep(0 * time_step.prev_action)


def test_a_trained_base_acts_as_its_run_did_and_leaves_the_conf_in_force(tmp_path):
    lines = chain("FrameStacker", "ActionHistory") + "SacAlgorithm.actor_hidden_sizes = (8,)"
    source = trained(tmp_path / "source", "Sac", ARM, lines)
    (conf := tmp_path / "own.py").write_text(
        "import alf_async as alf\n@alf.configurable\ndef gain(value=0): return value\n"
        "alf.config('gain', value=3)\nalf.config('SacAlgorithm', actor_hidden_sizes=(5,))"
    )
    load_conf(conf)
    base = pickle.loads(pickle.dumps(TrainedBase.read(str(tmp_path / "source"))))
    given, expected = greedy_rows(Silent(), ARM, base_policy=base), greedy_rows(source.policy, ARM)
    assert (given["step_type"] == StepType.FIRST).sum() == 2
    assert np.allclose(given["action"], expected["action"], atol=1e-5)
    assert (get_config_value("gain.value"), get_config_value("SacAlgorithm.actor_hidden_sizes")) == (3, (5,))
    with pytest.raises(ConfError, match="do not fit the base_policy"):
        greedy_rows(Silent(), VECTOR, base_policy=base)


def test_only_a_folder_whose_plant_never_moved_can_be_given_another_start(tmp_path):
    trained(tmp_path / "source", "Sac")
    trained(tmp_path / "own", "Sac")
    config = TrainerConfig(init_from=str(tmp_path / "source"))
    with pytest.raises(ConfError, match="did not begin from"):
        RunState(tmp_path / "own", config)
    write_checkpoint(checkpoint_paths(tmp_path / "own")[5], {"counters": {"transitions": 0}})
    assert not RunState(tmp_path / "own", config).has_checkpoint
