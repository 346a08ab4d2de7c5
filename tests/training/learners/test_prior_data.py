import functools
import json
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from commands import export_dataset
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.core import Layout, leaves
from runs.recordings import record
from training.learners.streams import LAYOUT, chunked_streams, play, rows_of, whole_transitions
from training.learners.test_learners import OffPolicySpy, OnPolicySpy, build, episode

from alf_async import ConfError
from alf_async.transformers import FrameStacker, ObservationNormalizer

pytestmark = pytest.mark.filterwarnings("ignore:.* is set to None")

FRESH = 1000  # added to the names of a run's own rows


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def prior(tmp_path):
    return str(record(tmp_path / "prior", [rows_of(episode(20))]))


def fresh_rows(count):
    rows = rows_of(episode(count))
    rows["observation"] += FRESH
    return rows


def next_batch(agent, learner):
    next(learner.train(1))
    return agent.algorithm.seen[-1]


def distinct_transitions(batch):
    return set(map(tuple, torch.column_stack(leaves(batch)).tolist()))


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.001, 1), (0.25, 16), (0.999, 63), (1, 64)])
def test_each_batch_has_the_set_share_of_prior_data(prior, share, count):
    agent, learner = build(OffPolicySpy, prior_data=prior, prior_data_share=share, replay_buffer_length=8)
    learner.add(fresh_rows(100))  # which overwrites replay many times, and no prior data
    for _ in range(3):
        batch = next_batch(agent, learner)
        assert {len(leaf) for leaf in leaves(batch)} == {64}
        assert (batch.observation < FRESH).sum() == count
    assert learner.replay_steps == 7


def test_learning_begins_when_initial_collect_steps_says(prior):
    agent, learner = build(OffPolicySpy, prior_data=prior, initial_collect_steps=0)
    assert learner.ready
    assert next_batch(agent, learner).observation.shape == (64, 1)

    _, learner = build(OffPolicySpy, prior_data=prior, initial_collect_steps=5)
    assert not learner.ready
    learner.add(fresh_rows(6))
    assert learner.ready


@settings(max_examples=15)
@given(chunked_streams(), st.integers(0, 2), st.integers(1, 3))
def test_prior_data_gives_the_transitions_that_replay_gave(tmp_path_factory, chunks, history, n):
    steps = [step for chunk in chunks for step in chunk]
    if not whole_transitions(steps, history):
        return
    folder = record(tmp_path_factory.mktemp("run"), map(rows_of, chunks))
    stacker = functools.partial(FrameStacker, stack_size=history + 1)
    shared = {"mini_batch_length": n + 1, "mini_batch_size": 2000}
    online = build(OffPolicySpy, stacker, 3, replay_buffer_length=100, **shared)
    online[1].add(rows_of(steps))
    offline = build(OffPolicySpy, stacker, prior_data=str(folder), **shared)
    assert distinct_transitions(next_batch(*offline)) == distinct_transitions(next_batch(*online))


def test_one_recording_never_continues_another(tmp_path):
    rows = rows_of(episode(10))
    halves = [str(record(tmp_path / name, [part])) for name, part in [("a", rows[:5]), ("b", rows[5:])]]
    batch = next_batch(*build(OffPolicySpy, prior_data=halves, mini_batch_size=500))
    assert set(batch.observation.flatten().tolist()) == {1, 2, 3, 4, 6, 7, 8, 9}


def test_statistics_see_each_prior_step_once_even_after_a_resume(prior):
    without, learner = build(OffPolicySpy, ObservationNormalizer)
    learner.add(rows_of(episode(20)))
    learner.add(fresh_rows(5))
    first, learner = build(OffPolicySpy, ObservationNormalizer, prior_data=prior)
    learner.add(fresh_rows(5))
    resumed, learner = build(OffPolicySpy, ObservationNormalizer, prior_data=prior)
    resumed.load_state_dict(first.state_dict())
    learner.restore(fresh_rows(5))
    for agent in (first, resumed):
        torch.testing.assert_close(agent.transformers.state_dict(), without.transformers.state_dict())


def test_each_ring_is_prioritised_by_its_own_errors(tmp_path):
    old, new = rows_of(episode(6)), rows_of(episode(6))
    # The spy's TD error is the observation.
    old["observation"][:, 0], new["observation"][:, 0] = [1, 1, 900, 1, 1, 1], [2, 2, 2, 2, 800, 2]
    options = {"priority_replay": True, "priority_replay_alpha": 1.0}
    agent, learner = build(OffPolicySpy, prior_data=str(record(tmp_path / "old", [old])), **options)
    learner.add(new)
    next_batch(agent, learner)
    drawn = next_batch(agent, learner).observation
    assert 31 <= (drawn == 900).sum() <= 32
    assert 31 <= (drawn == 800).sum() <= 32


def test_an_exported_run_gives_the_same_transitions_by_id_and_by_folder(tmp_path):
    events = ["step", "step", "terminate", "step", "step", "drop", "step", "step", "truncate", "step", "step"]
    run = record(
        tmp_path / "run", [rows_of(play([(source, event) for event in events for source in (0, 1)]))]
    )
    folder = export_dataset(run, dataset_id="tests/round-trip-v0")
    found = [
        distinct_transitions(
            next_batch(*build(OffPolicySpy, prior_data=str(name), mini_batch_length=3, mini_batch_size=500))
        )
        for name in (run, "tests/round-trip-v0", folder, folder / "data")
    ]
    assert len(found[0]) == 12
    assert all(each == found[0] for each in found)


def test_a_dataset_from_minaris_own_collector_gives_the_steps_that_were_taken():
    env, taken = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12)), set()
    for seed, actions in enumerate([[0] * 12, [0, 1] * 6]):  # one falls, and one meets the time limit
        observation, _ = env.reset(seed=seed)
        for action in actions:
            after, reward, terminated, truncated, _ = env.step(action)
            taken.add((*observation.tolist(), action, reward, 0.5 * (not terminated), *after.tolist(), 1))
            observation = after
            if terminated or truncated:
                break
    env.create_dataset("collected-v0")
    env.close()
    layout = Layout(env.observation_space, env.action_space)
    batch = next_batch(*build(OffPolicySpy, layout=layout, prior_data="collected-v0", mini_batch_size=1000))
    assert distinct_transitions(batch) == taken
    assert set(batch.discount.tolist()) == {0, 0.5}


def make_dataset(name, **changes):
    fields = {
        "observations": np.ones((3, 1), np.float32),
        "actions": -np.ones((2, 1), np.float32),
        "rewards": np.zeros(2),
        "terminations": np.zeros(2, bool),
        "truncations": np.array([False, True]),
    }
    buffers = [minari.data_collector.EpisodeBuffer(**fields | changes)]
    with pytest.warns(UserWarning):
        return minari.create_dataset_from_buffers(
            name, buffers, observation_space=LAYOUT.observation_space, action_space=LAYOUT.action_space
        )


def refusal(prior_data, ctor=OffPolicySpy, **options):
    with pytest.raises(ConfError) as caught:
        build(ctor, prior_data=prior_data, **options)
    return str(caught.value)


def test_other_spaces_are_refused_with_the_difference(prior):
    make_dataset("small-v0")
    layout = Layout(LAYOUT.observation_space, spaces.Box(-2, 0, (1,), np.float32))
    for name, kind in [(prior, "run"), ("small-v0", "dataset")]:
        message = refusal(name, layout=layout)
        assert f"from -1000000.0 to 0.0 in the {kind}, Box of float32 with shape (1,) from -2.0" in message
        assert "observation:" not in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"observations": np.full((3, 1), np.nan)}, "observation is not finite"),
        ({"actions": np.full((2, 1), -1e300)}, "action is not finite"),
        ({"rewards": np.array([0, np.inf])}, "reward is not finite in step 1"),
        ({"observations": np.ones((2, 1))}, "observation has 2 entries instead of 3"),
    ],
)
def test_a_dataset_with_bad_values_is_refused(changes, words):
    make_dataset("bad-v0", **changes)
    assert words in refusal("bad-v0")


def test_values_in_other_units_are_refused_and_a_glitch_or_an_overshoot_is_not(tmp_path, caplog):
    radians = Layout(spaces.Box(-np.pi, np.pi, (1,)), LAYOUT.action_space)

    def run(name, values, layout=LAYOUT):
        rows = rows_of(episode(len(values)))
        rows["observation"][:, 0] = values
        return str(record(tmp_path / name, [rows], layout))

    degrees = np.linspace(-80, 95, 20)
    make_dataset("degrees-v0", observations=np.full((3, 1), 90, np.float32))
    for name in (run("degrees", degrees), "degrees-v0"):
        assert "far outside the env's bounds of -3.142 to 3.142. Is it in other units" in refusal(
            name, layout=radians
        )
    for name, values in [("glitch", [1] * 18 + [65535] * 2), ("overshoot", [5] * 20)]:
        build(OffPolicySpy, prior_data=run(name, values), layout=radians)
    assert "far outside" not in caplog.text
    build(OffPolicySpy, prior_data=run("own", degrees, radians), layout=radians)
    assert "had the same bounds" in caplog.text


def test_a_damaged_dataset_is_refused(datasets):
    make_dataset("damaged-v0")
    (datasets / "damaged-v0/data/main_data.hdf5").write_bytes(b"not HDF5")
    assert "cannot be read" in refusal("damaged-v0")
    path = datasets / "damaged-v0/data/metadata.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "action_space"})
    )
    assert "does not hold the spaces" in refusal("damaged-v0")


def test_missing_empty_and_non_finite_sources_are_refused(tmp_path, prior):
    assert "is not a folder" in refusal(str(tmp_path / "absent"))
    assert "minari download absent/data-v0" in refusal([prior, "absent/data-v0"])
    assert "holds no experience" in refusal(str(tmp_path))
    assert "name is empty" in refusal([""])
    assert "holds no step" in refusal([prior, str(record(tmp_path / "reset", [rows_of(episode(1))]))])
    rows = rows_of(episode(4))
    rows["prev_action"][2] = np.nan
    assert "prev_action that are not finite" in refusal(str(record(tmp_path / "nan", [rows])))


def test_an_on_policy_algorithm_is_refused(prior):
    assert "OnPolicySpy is on-policy" in refusal(prior, OnPolicySpy)


def test_data_that_does_not_fit_in_memory_is_refused(prior, monkeypatch):
    monkeypatch.setattr("alf_async.unroll.realtime.memory.available_memory", lambda: 400)
    assert "prior_data, with 20 rows, needs 460 bytes" in refusal(prior, mini_batch_size=2)


def test_only_a_dataset_needs_the_extra(prior, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    assert build(OffPolicySpy, prior_data=prior, initial_collect_steps=0)[1].ready
    assert 'pip install ".[minari]"' in refusal("some/data-v0")


def test_on_policy_learning_leaves_out_takeovers_and_greedy_episodes():
    rows = rows_of(play([(0, event) for event in ["step"] * 5 + ["truncate"] + ["step"] * 3]))
    rows["intervened"][3], rows["greedy"][6:] = True, True
    agent, learner = build(OnPolicySpy, initial_collect_steps=4)
    learner.add(rows[:5])
    assert not learner.ready
    learner.add(rows[5:])
    rollout = next_batch(agent, learner)
    assert rollout.observation.flatten().tolist() == [1, 2, 4, 5]
    assert rollout.continued.tolist() == [True, False, True, False]

    agent, learner = build(OffPolicySpy, mini_batch_size=500)
    learner.add(rows)
    assert set(next_batch(agent, learner).observation.flatten().tolist()) == {1, 2, 3, 4, 5, 7, 8}
