import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from algorithms.ppo_support import Session, tensors
from gymnasium import spaces
from internal.config import TrainerConfig
from internal.core import Layout, leaves, map_nest
from internal.training import with_defaults
from unrollers import Runner

from alf_async import ConfError
from alf_async.algorithms import PpoAlgorithm, Task
from alf_async.algorithms.ppo_networks import Critic
from alf_async.transformers import FrameStacker, ObservationNormalizer

VECTOR = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    move=spaces.Box(10, 14, (2,)),
    tool=spaces.Tuple([spaces.MultiDiscrete([2, 4], start=[5, -1]), spaces.MultiBinary(2)]),
)
ACTION_SPACES = [
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(0, 9, (2,), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 4], [1, 3]]),
    spaces.MultiBinary([2, 2]),
    MIXED,
]
SMALL = {"count": 4, "initial_collect_steps": 64, "num_updates_per_train_iter": 2}


class Cued(gym.Env):
    """Shows a cue of -1 or 1. Each element of the action earns its share of 1 by following it."""

    observation_space, action_space = VECTOR, MIXED

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        return np.float32([self.cue, 1]), {}

    def step(self, action):
        assert action in self.action_space
        (grip, _), lights = action["tool"]
        moves = 1 - abs(action["move"] - 12 - self.cue) / 2
        reward = np.mean([*moves, *(np.append(lights, grip - 5) == (self.cue > 0))])
        return self.reset()[0], self.scale * reward, self.np_random.random() < 0.2, False, {}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("greedy", [False, True])
def test_acts_legally_in_numpy(space, greedy):
    policy = PpoAlgorithm(
        Task(VECTOR, space), recurrent="gru" if greedy else "lstm", initial_action_std=3
    ).policy
    layout = Layout(VECTOR, space)
    time_step = layout.time_step(layout.empty(20))
    runner = Runner(policy, time_step, greedy=greedy)
    assert (runner.backend, runner.fallback_reason) == ("numpy", None)
    columns = iter(runner.step()[0])
    actions = map_nest(lambda _: next(columns), time_step.prev_action)
    for env in range(20):
        assert map_nest(lambda column: column[env, ...], actions) in space  # noqa: B023


def test_samples_log_probabilities_and_entropy_match_torch_distributions():
    torch.manual_seed(0)
    policy = PpoAlgorithm(Task(VECTOR, MIXED)).policy.requires_grad_(False)
    policy.actor[-1].bias.normal_()
    layout = Layout(VECTOR, MIXED)
    info = policy.rollout_step(
        tensors(layout.time_step(layout.empty(20_000))), policy.initial_state(20_000)
    ).info
    outputs = policy.outputs(torch.zeros(1, 2))
    mean, choices, lights = (output[0].flatten() for output in outputs)
    normal = torch.distributions.Normal(mean, 0.6)
    logits = [choices[:2], choices[4:], lights[:2], lights[2:]]
    categoricals = [torch.distributions.Categorical(logits=each) for each in logits]

    moves, picks = info["samples"][0], torch.cat(info["samples"][1:], dim=1).T
    expected = normal.log_prob(moves).sum(1) + sum(map(lambda d, x: d.log_prob(x), categoricals, picks))
    torch.testing.assert_close(info["log_prob"], expected)
    entropy = normal.entropy().sum() + sum(each.entropy() for each in categoricals)
    torch.testing.assert_close(policy.mean_entropy(outputs), entropy)
    assert (moves.mean(0) - mean).abs().max() < 0.02 and (moves.std(0) - 0.6).abs().max() < 0.02
    for categorical, picked in zip(categoricals, picks, strict=True):
        torch.testing.assert_close(picked.bincount() / 20_000, categorical.probs, atol=0.02, rtol=0)


@pytest.mark.parametrize("recurrent", [None, "gru", "lstm"])
def test_the_learner_recomputes_what_the_acting_policy_recorded(recurrent):
    """This holds only if stacks, recorded states and windows all line up, also across iterations."""
    ppo = {"recurrent": recurrent, "learning_rate": 0.02, "entropy_regularization": 0.01}
    session = Session(Cued, ppo=ppo, data_transformer_ctor=FrameStacker, mini_batch_length=3, **SMALL)
    algorithm, gaps = session.agent.algorithm, []
    targets = algorithm._targets

    def spy(rollout, minibatches):
        result = targets(rollout, minibatches)
        gaps.append((result[0].log_prob - rollout.policy_info["log_prob"]).abs())
        return result

    algorithm._targets = spy
    session.iterate()
    session.iterate()
    assert gaps[0].max() < 1e-4
    # The old weights chose the first action of each env, and so the states of its first window.
    assert 1 <= (gaps[1] > 1e-4).sum() <= SMALL["count"] * (3 if recurrent else 1)


def test_learns_every_kind_of_action_at_once_despite_lag():
    session = Session(Cued, lag=2, ppo={"gamma": 0.5}, initial_collect_steps=256, mini_batch_size=128)
    session.train(14)
    layout = session.layout
    rows = layout.empty(2)
    rows["observation"] = [[-1, 1], [1, 1]]
    policy = session.agent.policy
    action = policy.predict_step(tensors(layout.time_step(rows)), policy.initial_state(2)).output
    assert action["tool"][0][:, 0].tolist() == [5, 6]
    assert action["tool"][1].tolist() == [[0, 0], [1, 1]]
    assert (action["move"] - torch.tensor([[11], [13]])).abs().max() < 0.5


def test_the_size_of_the_rewards_does_not_matter():
    def weights(scale):
        session = Session(lambda: Cued(scale=scale), **SMALL)
        session.train(2)
        return session.agent.policy.actor[-1].weight

    torch.testing.assert_close(weights(0.01), weights(1000.0), atol=1e-4, rtol=0)


def test_a_change_of_units_keeps_the_critics_values():
    critic, features = Critic(2, [4]), torch.randn(5, 2)
    torch.nn.init.normal_(critic.layers[-1].weight)
    before = critic.values(features)
    normalised = critic.adapt_to(torch.tensor([10.0, 30]))
    assert normalised.tolist() == [-1, 1]
    torch.testing.assert_close(critic.values(features), before)


@pytest.mark.parametrize(
    ("recurrent", "lowest", "highest"), [("gru", 0.9, 1), ("lstm", 0.9, 1), (None, 0.25, 0.75)]
)
def test_only_a_recurrent_policy_recalls(recurrent, lowest, highest):
    ppo = {"recurrent": recurrent, "recurrent_size": 16, "learning_rate": 5e-3}
    settings = {"initial_collect_steps": 256, "mini_batch_size": 64, "num_updates_per_train_iter": 4}
    session = Session(
        lambda: gym.make("alf_async.envs.recall:Recall-v0", cues=2, delay=2), 16, lag=1, ppo=ppo, **settings
    )
    assert lowest <= session.train(15) <= highest


# torch's recurrent cells do not run on the lazy device.
@pytest.mark.parametrize(
    ("device", "recurrent"), [("lazy", None), ("cuda", None), ("cuda", "gru"), ("cuda", "lstm")]
)
def test_learns_on_another_device(device, recurrent):
    settings = {"initial_collect_steps": 8, "num_updates_per_train_iter": 1, "mini_batch_length": 2}
    ppo = {"recurrent": recurrent, "entropy_regularization": 0.01}
    session = Session(
        Cued, 2, device=device, ppo=ppo, data_transformer_ctor=ObservationNormalizer, **settings
    )
    [metrics] = session.iterate()
    assert {value.device.type for value in metrics.values()} == {device}
    assert all(value.cpu().isfinite() for value in metrics.values())
    assert not session.agent.algorithm.policy.actor[-1].bias.cpu().eq(0).all()


def test_the_state_dict_is_finite_and_loads_safely_and_no_optimizer_is_made_early():
    session = Session(Cued, ppo={"recurrent": "lstm"}, **SMALL)
    fresh = copy.deepcopy(session.agent)
    assert "optimizers" not in vars(fresh.algorithm)
    session.iterate()
    file = io.BytesIO()
    torch.save(session.agent.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(fresh.state_dict(), session.agent.state_dict())
    assert all(tensor.isfinite().all() for tensor in leaves(fresh.state_dict()))


def test_a_rollout_of_one_step_gives_finite_weights():
    session = Session(Cued, count=1, initial_collect_steps=1, ppo={"recurrent": "gru"})
    for _ in range(3):
        session.iterate()
    assert all(tensor.isfinite().all() for tensor in session.agent.state_dict().values())


def test_a_recurrent_policy_gets_windows_by_default():
    algorithm = PpoAlgorithm(Task(VECTOR, VECTOR), recurrent="gru")
    assert with_defaults(TrainerConfig(), algorithm).mini_batch_length == 16
    assert with_defaults(TrainerConfig(), PpoAlgorithm).mini_batch_length == 1


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict(), spaces.Box(0, 1, (0,))], ids=str)
def test_refuses_action_spaces_that_it_cannot_drive(space):
    with pytest.raises(ConfError, match=type(space).__name__):
        PpoAlgorithm(Task(VECTOR, space))
