"""Choices are legal under an action_mask, and gentle beside a Box."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from algorithms.off_policy_support import VECTOR, act, build, random_batch, sample, set_outputs, time_step
from algorithms.off_policy_support import weights as weights_of
from algorithms.ppo_support import Session, tensors
from gymnasium import spaces
from internal.config import TrainerConfig
from internal.core import Layout, leaves, map_nest
from internal.saved import RandomPlayer
from internal.training import RandomShifts, build_agent, learner_for, with_defaults
from internal.unroll import make_compiled_runner
from unrollers import Runner

from alf_async.algorithms import DqnAlgorithm, PpoAlgorithm, Progress, SacAlgorithm, Task, XqcAlgorithm
from alf_async.transformers import ActionHistory, DataTransformer, FrameStacker, ObservationNormalizer

OFF_POLICY = [XqcAlgorithm, SacAlgorithm, DqnAlgorithm]
FOUR = spaces.Discrete(4, start=-1)
PAIR = spaces.MultiDiscrete([2, 3], start=[4, 0])
HAND = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))
TOOLS = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), led=spaces.Discrete(2), tool=FOUR)


def flags(size, dtype=np.int8):
    return spaces.Box(0, 1, (size,), dtype)


def masked(mask):
    return spaces.Dict(action_mask=mask, observation=VECTOR)


def allows_four(mask, action):
    return mask[action + 1] if mask.any() else action == -1


def allows_pair(mask, action):
    parts = mask if isinstance(mask, tuple) else (mask[:2], mask[2:])
    return all(own[at] if own.any() else at == 0 for own, at in zip(parts, action - PAIR.start, strict=True))


# The action's space, the mask's, and whether one step's mask allows its action.
FORMS = {
    **{
        dtype.__name__: (FOUR, flags(4, dtype), allows_four)
        for dtype in (np.int8, np.bool_, np.uint16, np.float16, np.float64)
    },
    "binary": (FOUR, spaces.MultiBinary(4), allows_four),
    "flat": (PAIR, flags(5), allows_pair),
    "tuple": (PAIR, spaces.Tuple([flags(2), flags(3, np.float32)]), allows_pair),
    "one part": (TOOLS, flags(4), lambda mask, action: allows_four(mask, action["tool"])),
    "all parts": (TOOLS, flags(6), lambda mask, action: allows_four(mask[2:], action["tool"])),
    "by name": (
        TOOLS,
        spaces.Dict(tool=flags(4)),
        lambda mask, action: allows_four(mask["tool"], action["tool"]),
    ),
}


class ReadingsOnly(DataTransformer):
    traceable = True

    def __init__(self, observation_space):
        super().__init__(observation_space["observation"])

    def transform_observation(self, observation):
        return observation["observation"]


TRANSFORMERS = {
    "none": [],
    "all": [FrameStacker, ActionHistory, partial(ObservationNormalizer, fields=["action_mask"])],
    "history": [ActionHistory],
    "dropped": [ReadingsOnly],
}


def configured(ctor, transformers=(), **settings):
    torch.manual_seed(0)
    config = TrainerConfig(algorithm_ctor=ctor, data_transformer_ctor=list(transformers), **settings)
    return with_defaults(config, ctor)


def row(nest, index):
    return map_nest(lambda leaf: leaf[index], nest)


def draw(observation, random):
    """Fills in new readings, and masks of which some allow nothing."""
    observation["observation"][...] = random.uniform(-1, 1, observation["observation"].shape)
    for leaf in leaves(observation["action_mask"]):
        leaf[...] = random.random(leaf.shape) < 0.4


def assert_acts_legally(ctor, form, transformers, greedy, backend=None, envs=8, **options):
    action_space, mask_space, allows = FORMS[form]
    agent = build_agent(configured(ctor, transformers), masked(mask_space), action_space, envs)
    layout, random = Layout(masked(mask_space), action_space), np.random.default_rng(0)
    step = layout.time_step(layout.empty(envs))
    agent.set_progress(0, Progress(0, int(greedy), 0))
    agent.policy.traceable = backend != "torch"
    runner = Runner(agent.policy, step, greedy=greedy, **options)
    assert backend in (None, runner.backend), runner.fallback_reason
    for _ in range(15):
        draw(step.observation, random)
        columns = iter(runner.step()[0])
        actions = map_nest(lambda _: next(columns), step.prev_action)  # noqa: B023
        assert all(
            allows(row(step.observation["action_mask"], env), row(actions, env)) for env in range(envs)
        )
        step.step_type[:] = 1


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(
    ("ctor", "form"),
    [
        (ctor, form)
        for ctor in (*OFF_POLICY, PpoAlgorithm)
        for form in FORMS
        if not (ctor is DqnAlgorithm and FORMS[form][0] is TOOLS)
    ],
)
def test_every_form_of_mask_is_obeyed(ctor, form, greedy):
    assert_acts_legally(ctor, form, [], greedy, "torch" if form.endswith("16") else "numpy")


@pytest.mark.parametrize("backend", ["torch", "numpy"])
@pytest.mark.parametrize("transformers", list(TRANSFORMERS)[1:])
@pytest.mark.parametrize("ctor", [*OFF_POLICY, partial(PpoAlgorithm, recurrent="gru")])
def test_the_newest_mask_is_obeyed_behind_transformers(ctor, transformers, backend):
    assert_acts_legally(ctor, "flat", TRANSFORMERS[transformers], False, backend)


@pytest.mark.parametrize(
    ("ctor", "form", "greedy"),
    [(XqcAlgorithm, "by name", False), (DqnAlgorithm, "int8", False), (PpoAlgorithm, "tuple", True)],
)
def test_the_compiled_runner_obeys_too(ctor, form, greedy):
    assert_acts_legally(ctor, form, [], greedy, "numba", envs=1, factories=[make_compiled_runner])


def test_the_mask_passes_a_frozen_encoder():
    space = spaces.Dict(action_mask=flags(4), camera=spaces.Box(0, 255, (8, 8, 3), np.uint8))
    config = configured(XqcAlgorithm, [FrameStacker], frozen_encoder=partial(torch.nn.Conv2d, 3, 2, 3))
    policy, layout = build_agent(config, space, FOUR, 40).policy.eval(), Layout(space, FOUR)
    step = tensors(layout.time_step(layout.empty(40)))
    step.observation["action_mask"].copy_(torch.eye(4).repeat(10, 1))
    assert act(policy.rollout_step, step).tolist() == [-1, 0, 1, 2] * 10


def test_a_mask_in_the_shape_of_a_picture_is_not_shifted():
    board = spaces.Box(0, 1, (8, 8), np.uint8)
    observation = sample(space := spaces.Dict(action_mask=board, board=board), 8)
    shifted = RandomShifts(space, 0.25, np.random.default_rng(0))(observation)
    assert [shifted[key].equal(observation[key]) for key in space] == [True, False]


@pytest.mark.parametrize("form", FORMS)
def test_the_random_player_obeys_and_tries_every_choice(form):
    action_space, mask_space, allows = FORMS[form]
    torch.manual_seed(0)
    layout, player, random = (
        Layout(masked(mask_space), action_space),
        RandomPlayer(action_space),
        np.random.default_rng(0),
    )
    observation, tried = layout.view(layout.empty(1), "observation"), set()
    for _ in range(100):
        draw(observation, random)
        action = player(row(observation, 0))
        assert action in action_space and allows(row(observation["action_mask"], 0), action)
        tried.add(np.ravel(leaves(action)[-1])[-1])
    assert len(tried) == (3 if action_space is PAIR else 4)


def with_masks(batch, mask):
    mask = torch.tensor([mask] * len(batch.reward), dtype=torch.int8)
    return batch._replace(
        observation={**batch.observation, "action_mask": mask},
        next_observation={**batch.next_observation, "action_mask": mask},
    )


@pytest.mark.parametrize("ctor", [*OFF_POLICY, partial(DqnAlgorithm, double=False, dueling=False)])
def test_the_value_of_an_illegal_choice_reaches_no_target(ctor):
    kind, settings = (ctor.func, ctor.keywords) if isinstance(ctor, partial) else (ctor, {})
    batch = with_masks(random_batch(FOUR, masked(flags(4)), size=64), [1, 1, 1, 0])
    errors = []
    for lure in (0, 50):
        algorithm = build(kind, FOUR, masked(flags(4)), **settings)
        if kind is DqnAlgorithm:
            set_outputs(algorithm.policy.network.advantage, [0.0, 1, 2, lure])
            # The dueling head's mean has a share of every advantage, so only that of the learner is raised.
            set_outputs(algorithm.target.network.advantage, [0.0, 1, 2, lure * bool(settings)])
            errors.append(algorithm._value_target(batch))
        else:
            *_, bias = algorithm.policy.actor.parameters()
            bias.data[3] += lure
            errors.append(algorithm.update(batch).td_error)
    torch.testing.assert_close(*errors)


@pytest.mark.parametrize("mask", [[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0]])
@pytest.mark.parametrize("ctor", OFF_POLICY)
def test_learning_stays_finite_on_empty_masks_and_illegal_demonstrations(ctor, mask):
    algorithm = build(ctor, FOUR, masked(flags(4)))
    batch = with_masks(random_batch(FOUR, masked(flags(4)), size=32), mask)
    loss = algorithm.imitation_loss(batch)
    loss.backward()
    assert (0 < loss < 2) if sum(mask) > 1 else loss == 0
    assert all(each.grad.isfinite().all() for each in algorithm.parameters() if each.grad is not None)
    for _ in range(4):
        assert all(value.isfinite() for value in algorithm.update(batch).metrics.values())
    assert weights_of(algorithm).isfinite().all()


@pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm])
def test_the_target_entropy_is_a_share_of_what_the_mask_leaves(ctor):
    """A share of all 64 choices' entropy is out of reach of two, and would raise the temperature for ever."""
    many, options = spaces.Discrete(64), {"choice_entropy_share": 0.3} if ctor is XqcAlgorithm else {}
    algorithm = build(ctor, many, masked(flags(64)), **options)
    batch = with_masks(random_batch(many, masked(flags(64)), size=16), [1, 1] + [0] * 62)
    tuned = algorithm.choices if ctor is XqcAlgorithm else algorithm
    if ctor is XqcAlgorithm:
        tuned.settled.fill_(1)
        tuned.log_temperature.fill_(-0.5)
    before = tuned.log_temperature.item()
    for _ in range(4):
        algorithm.update(batch)
    assert tuned.log_temperature.item() < before


class Cards(gym.Env):
    """The highest card that may be played earns the most."""

    observation_space, action_space = masked(flags(4)), FOUR

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._deal(), {}

    def step(self, action):
        assert allows_four(self._mask, action)
        return self._deal(), float(action), self.np_random.random() < 0.2, False, {}

    def _deal(self):
        self._mask = self.np_random.integers(2, size=4, dtype=np.int8)
        return {"action_mask": self._mask, "observation": np.zeros(3, np.float32)}


@pytest.mark.parametrize("transformers", ["none", "all", "dropped"])
@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_ppo_learns_from_the_probabilities_with_which_it_acted(recurrent, transformers):
    ctors = [each for each in TRANSFORMERS[transformers] if not isinstance(each, partial)]
    ppo = {"recurrent": recurrent, "entropy_regularization": 0.01}
    settings = {"initial_collect_steps": 64, "mini_batch_size": 16, "mini_batch_length": 4}
    session = Session(Cards, ppo=ppo, data_transformer_ctor=ctors, num_updates_per_train_iter=1, **settings)
    for metrics in session.iterate():
        assert metrics["lag_kl"].abs() < 1e-6 and 0.3 < metrics["entropy"] < 0.9
    assert weights_of(session.agent).isfinite().all()


@pytest.mark.parametrize("transformers", ["all", "dropped"])
@pytest.mark.parametrize("ctor", OFF_POLICY)
def test_an_encoder_sees_just_what_the_transformers_give(ctor, transformers):
    """So its weights fit those of a run that was stored before masks were obeyed."""

    class Strict(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.space, self.output_size = space, gym.spaces.flatdim(space)

        def forward(self, observation):
            assert isinstance(observation, dict) == isinstance(self.space, spaces.Dict)
            assert not isinstance(observation, dict) or list(observation) == list(self.space)
            return torch.ones(len(leaves(observation)[0]), self.output_size)

    settings = {"mini_batch_size": 8, "initial_collect_steps": 10}
    config = configured(partial(ctor, encoder_ctor=Strict), TRANSFORMERS[transformers], **settings)
    layout = Layout(masked(flags(4)), FOUR)
    agent, rows = build_agent(config, masked(flags(4)), FOUR, 1), layout.empty(20)
    draw(layout.view(rows, "observation"), np.random.default_rng(0))
    rows["sequence"], rows["step_type"][1:] = range(20), 1
    learner = learner_for(agent, config, layout)
    learner.add(rows)
    metrics = [value for _ in range(2) for each in learner.train(1) for value in each.values()]
    assert metrics and all(value.isfinite() for value in metrics)


@pytest.mark.parametrize("transformers", [[], [partial(FrameStacker, stack_size=2)]])
def test_a_mask_that_does_not_fit_is_an_ordinary_entry_and_the_run_says_so(caplog, transformers):
    config, layout = configured(DqnAlgorithm, transformers), Layout(masked(flags(2)), FOUR)
    agent = build_agent(config, masked(flags(2)), FOUR, 100)
    learner_for(agent, config, layout)
    assert "2 of its 2 values are NOT obeyed" in caplog.text
    assert len(act(agent.policy.rollout_step, tensors(layout.time_step(layout.empty(100)))).unique()) == 4


def explored(algorithm, space, steps, envs=200):
    """The choices [steps, envs] of a policy that has learned nothing."""
    algorithm.follow_schedule(Progress(0, 0, 0))
    step, state, choices = time_step(sample(VECTOR, envs)), algorithm.policy.initial_state(envs), []
    for _ in range(steps):
        action, state, _ = algorithm.policy.rollout_step(step, state)
        choices.append(action["grip"] if space is HAND else action)
    return torch.stack(choices), step, state


@pytest.mark.parametrize(("interval", "held"), [(0, 12), (0.01, 25), (0.2, 5), (0.001, 50)])
@pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm, PpoAlgorithm])
def test_a_gripper_is_held_and_yet_as_random_at_each_step(ctor, interval, held):
    torch.manual_seed(0)
    grips, *_ = explored(ctor(Task(VECTOR, HAND, step_interval=interval)), HAND, 2 * held + 1)
    switches = grips.diff(dim=0).abs().float().mean(1)
    assert switches.nonzero().flatten().tolist() == [held - 1, 2 * held - 1]
    assert (switches[held - 1] - 0.5).abs() < 0.15 and (grips.float().mean(1) - 0.5).abs().max() < 0.15


@pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm, PpoAlgorithm])
def test_a_policy_that_is_sure_switches_at_once(ctor):
    algorithm = build(ctor, HAND)
    _, step, state = explored(algorithm, HAND, 2)
    algorithm.follow_schedule(Progress(2, 1, 0))
    for grip in (0, 1):
        *_, bias = algorithm.policy.actor.parameters()
        bias.data[-2:] = 50 * torch.eye(2)[grip]
        assert (algorithm.policy.rollout_step(step, state).output["grip"] == grip).all()


@pytest.mark.parametrize("ctor", [*OFF_POLICY, PpoAlgorithm])
def test_a_game_of_choices_alone_draws_anew_at_each_move(ctor):
    moves, *_ = explored(build(ctor, spaces.Discrete(2)), None, 10)
    assert (moves.diff(dim=0).abs().float().mean(1) - 0.5).abs().max() < 0.15
