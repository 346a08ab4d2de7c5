"""What XQC, SAC, TD3 and DQN all promise."""

import copy
import io

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import VECTOR, act, build, random_batch, sample, time_step, weights
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.core import leaves, leaves_with_paths, map_nest, pick, space_nest

from alf_async import ConfError
from alf_async.algorithms import DqnAlgorithm, Progress, SacAlgorithm, Td3Algorithm, XqcAlgorithm
from alf_async.algorithms.actions import BoxActions

FLOAT_MAX = np.finfo(np.float32).max
BOX = spaces.Box(10, 14, (1,))
PARTLY_FIXED = spaces.Box(np.float32([3, -0.1, 0, 0.3]), np.float32([3, 0.7, 0, 1e6]))
UNEVEN = spaces.MultiDiscrete([[2, 4], [1, 3]], start=[[5, -2], [0, 1]])
BOXES = [
    BOX,
    PARTLY_FIXED,
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(-0.3, 0.1, (2,), np.float16),
    spaces.Box(-1, 1, ()),
    spaces.Box(2, 2, (2,)),
    spaces.Box(0, 255, (2,), np.uint8),
    spaces.Box(-np.inf, np.inf, (2,)),
    spaces.Box(np.float32([5, -FLOAT_MAX]), np.float32([FLOAT_MAX, -7])),
]
DISCRETES = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([3, 3], np.uint8),
    UNEVEN,
    spaces.MultiBinary((2, 2)),
    spaces.Dict(pad=spaces.MultiBinary(2), gear=spaces.Tuple([spaces.Discrete(4, start=1)])),
]
MIXED = spaces.Dict(
    [("grip", DISCRETES[0]), ("arm", PARTLY_FIXED), ("rest", spaces.Tuple([BOXES[4], UNEVEN, BOXES[6]]))]
)
PAIRS = [
    *((ctor, space) for ctor in (XqcAlgorithm, SacAlgorithm, Td3Algorithm) for space in BOXES),
    *((ctor, space) for ctor in (XqcAlgorithm, SacAlgorithm, DqnAlgorithm) for space in DISCRETES),
    *((ctor, space) for ctor in (XqcAlgorithm, SacAlgorithm) for space in (MIXED, spaces.Tuple([BOX, BOX]))),
]
KINDS = [
    (XqcAlgorithm, PARTLY_FIXED, {}),
    (SacAlgorithm, PARTLY_FIXED, {"num_critics": 3, "critic_dropout": 0.1, "actor_update_period": 2}),
    (SacAlgorithm, UNEVEN, {"critic_layer_norm": True}),
    (Td3Algorithm, PARTLY_FIXED, {}),
    (DqnAlgorithm, UNEVEN, {"target_update_period": 2}),
    (XqcAlgorithm, MIXED, {}),
]
CAMERA_AND_MORE = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), more=spaces.Tuple([spaces.Discrete(3), VECTOR])
)


@pytest.mark.parametrize(("ctor", "space"), PAIRS, ids=str)
def test_actions_are_legal_before_and_after_learning(ctor, space):
    algorithm = build(ctor, space)
    # Huge observations drive the networks to their extremes.
    step = time_step(sample(VECTOR, 40) * torch.logspace(0, 6, 40)[:, None])
    for updates in (0, 1):
        algorithm.follow_schedule(Progress(10**6, updates, 1.0))
        for method in (algorithm.policy.rollout_step, algorithm.policy.predict_step):
            actions = act(method, step)
            for path, leaf in leaves_with_paths(space_nest(space)):
                assert pick(actions, path).numpy().dtype == leaf.dtype
                assert all(leaf.contains(np.asarray(action)) for action in pick(actions, path).numpy())
        update = algorithm.update(
            random_batch(space)._replace(action=map_nest(lambda leaf: leaf[:6], actions))
        )
        assert update.td_error.shape == (6,)
        assert all(value.shape == () and value.isfinite() for value in update.metrics.values())
        assert weights(algorithm).isfinite().all()


@pytest.mark.parametrize(
    ("ctor", "space"),
    [(SacAlgorithm, BOX), (Td3Algorithm, BOX), (SacAlgorithm, DISCRETES[0]), (DqnAlgorithm, DISCRETES[0])],
    ids=str,
)
class TestOnABandit:
    """The best action is the lowest when the cue is -1 and the highest when it is 1."""

    def test_warm_up_tries_everything_whatever_the_weights(self, ctor, space):
        algorithm = build(ctor, space)
        algorithm.follow_schedule(Progress(10**6, 0, 0.9))
        actions = algorithm.policy.rollout_step(time_step(torch.full((3000, 3), 1e4)), ()).output
        counts, _ = np.histogram(actions.detach(), 3, (10, 14) if space is BOX else (-1, 1))
        assert counts.min() > 700

    @pytest.mark.system
    def test_learns_to_follow_the_cue(self, ctor, space):
        algorithm = build(ctor, space, spaces.Discrete(2), hidden=(64, 64), learning_rate=0.003)
        batch = random_batch(space, spaces.Discrete(2), size=64)
        middle, best = (12, [10, 14]) if space is BOX else (0, [-1, 1])
        reward = (batch.action.flatten() - middle) * (2.0 * batch.observation - 1) * 5
        for _ in range(150):
            algorithm.update(batch._replace(reward=reward, discount=torch.zeros(64)))
        greedy = algorithm.policy.predict_step(time_step(torch.tensor([0, 1])), ()).output
        assert greedy.flatten().tolist() == pytest.approx(best, abs=0.3)


@pytest.mark.parametrize(
    ("ctor", "space", "options"), KINDS, ids=["xqc", "sac", "discrete-sac", "td3", "dqn", "mixed-xqc"]
)
class TestEachKind:
    def test_a_checkpoint_resumes_exactly(self, ctor, space, options):
        first, second = (build(ctor, space, CAMERA_AND_MORE, **options) for _ in range(2))
        batch = random_batch(space, CAMERA_AND_MORE)
        for _ in range(3):
            first.update(batch)
        file = io.BytesIO()
        torch.save([part.state_dict() for part in (first, *first.optimizers.values())], file)
        file.seek(0)
        states = torch.load(file, weights_only=True)
        for part, state in zip((second, *second.optimizers.values()), states, strict=True):
            part.load_state_dict(state)
        for algorithm in (first, second):
            torch.manual_seed(1)
            algorithm.update(batch)
        torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)

    def test_every_weight_learns_and_each_has_one_optimizer(self, ctor, space, options):
        algorithm = build(ctor, space, CAMERA_AND_MORE, **options)
        assert "optimizers" not in vars(algorithm)
        before = copy.deepcopy(dict(algorithm.named_parameters()))
        algorithm.update(random_batch(space, CAMERA_AND_MORE))
        assert [name for name, value in algorithm.named_parameters() if value.equal(before[name])] == []
        owned = [id(p) for each in algorithm.optimizers.values() for p in each.param_groups[0]["params"]]
        assert sorted(owned) == sorted(id(p) for p in algorithm.parameters() if p.requires_grad)

    def test_the_learning_rate_falls_over_the_run(self, ctor, space, options):
        algorithm = build(ctor, space, learning_rate=0.5, final_learning_rate=0.1, **options)
        for fraction, expected in [(0, 0.5), (0.25, 0.4), (1.01, 0.1)]:
            algorithm.follow_schedule(Progress(0, 1, fraction))
            for name in algorithm.optimizers.keys() - {"temperature"}:
                assert algorithm.optimizers[name].param_groups[0]["lr"] == pytest.approx(expected)

    @pytest.mark.parametrize("device", ["lazy", "cuda"])
    @pytest.mark.system
    def test_learns_and_acts_on_another_device(self, ctor, space, options, device):
        algorithm = build(ctor, space, CAMERA_AND_MORE, unrollers=(2, 3), **options).to(device)
        batch = random_batch(space, CAMERA_AND_MORE, device=device)
        algorithm.follow_schedule(Progress(1, 1, 0.5))
        update = algorithm.update(batch)
        with torch.no_grad():
            step = time_step(batch.observation, torch.arange(6, dtype=torch.int32).to(device))
            action = act(algorithm.policy.rollout_step, step)
        for tensor in (*leaves(action), update.td_error, *update.metrics.values()):
            assert tensor.device.type == device
            assert tensor.cpu().isfinite().all()


@pytest.mark.parametrize(
    ("ctor", "space", "message"),
    [
        (DqnAlgorithm, BOX, "DqnAlgorithm .* Box.*SacAlgorithm"),
        (Td3Algorithm, spaces.Discrete(2), "Td3Algorithm .* Discrete.*DqnAlgorithm"),
        (DqnAlgorithm, MIXED, "(?s)Dict.*XqcAlgorithm"),
        (Td3Algorithm, MIXED, "(?s)Dict.*XqcAlgorithm"),
        (XqcAlgorithm, spaces.Dict(), "Dict.*Wrap the env"),
        (SacAlgorithm, spaces.Text(3), "Text.*Wrap the env"),
        (SacAlgorithm, spaces.Box(0, 1, (0,)), "no values"),
    ],
)
def test_refuses_an_action_space_and_says_what_takes_it(ctor, space, message):
    with pytest.raises(ConfError, match=message):
        build(ctor, space)


@pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm, Td3Algorithm])
def test_missing_bounds_get_a_working_range_and_one_warning(ctor, caplog):
    space = spaces.Box(np.float32([-np.inf, 5, -FLOAT_MAX, -9]), np.float32([np.inf, np.inf, 1, 9]))
    algorithm = build(ctor, space, unbounded_action_range=3)
    assert not caplog.records
    for _ in range(2):
        algorithm.update(random_batch(spaces.Box(-1, 1, (4,))))
    [warning] = caplog.messages
    assert f"{ctor.__name__}.unbounded_action_range" in warning
    box = next(part for part in algorithm.modules() if isinstance(part, BoxActions))
    ends = box.to_env(torch.tensor([[-1.0] * 4, [1.0] * 4]))
    assert ends.tolist() == [[-3, 5, -3, -9], [3, 8, 1, 9]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-100, 100), st.just(0) | st.floats(0.01, 100)), min_size=1, max_size=4))
def test_box_actions_survive_the_round_trip(elements):
    low, width = np.array(elements).T
    space = spaces.Box(low, low + width, dtype=np.float64)
    actions, original = BoxActions(space, 1.0), sample(space, 3)
    unit = actions.from_env(original)
    assert unit.abs().max() <= 1
    torch.testing.assert_close(actions.to_env(unit), original, rtol=0, atol=1e-4)
