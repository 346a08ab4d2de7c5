"""What every PolicyRunner promises. A new runner is added to FACTORIES."""

import re

import numpy as np
import pytest
import torch
from folders import ROOT
from gymnasium import spaces
from internal.core import ArraySpec, Layout
from internal.unroll import WeightsLayout, WeightsPacker, probe
from torch import nn
from unrollers import HostedRunner, LateRunner, Runner

from alf_async import AlgStep, Policy, UnrollerError
from alf_async.unroll.policy.compiled.runner import make_compiled_runner
from alf_async.unroll.policy.numpy_replay.runner import make_numpy_runner

ARCHITECTURE = (ROOT / "docs/reference/architecture.md").read_text()
exec(re.findall(r"```python\n(.*?)```", ARCHITECTURE, re.DOTALL)[0], FROM_THE_DOCS := {})
# By the runner's name.
FACTORIES = {
    "torch": [],
    "numpy": [make_numpy_runner],
    "numba": [make_compiled_runner],
    "late": [LateRunner],
    "thread": [FROM_THE_DOCS["ThreadRunner"]],
}
HOSTED = ("server", "background")  # these have no factory, since another process builds their policy

BOX = spaces.Box(-1, 1, (2,))
PAIR = spaces.Dict({"arm": BOX, "grip": spaces.Discrete(2)})


class Answer(Policy):
    """Answers with a function of the time step and the state."""

    def __init__(self, function, initial=lambda batch_size: ()):
        super().__init__()
        self.rollout_step, self.initial_state = function, initial


class Recurrent(Policy):
    """Acts with the sum of its learned start and all observations since."""

    def __init__(self, start=0.0):
        super().__init__()
        self.start = nn.Parameter(torch.full((2,), start))

    def initial_state(self, batch_size):
        return {"sum": self.start.expand(batch_size, 2), "last": torch.zeros(batch_size, 2)}

    def recorded_state(self, state):
        return state["last"]

    def rollout_step(self, time_step, state):
        total = state["sum"] + time_step.observation
        return AlgStep(total, {"last": time_step.observation, "sum": total}, {"reward": time_step.reward * 2})

    def predict_step(self, time_step, state):
        return AlgStep(-time_step.observation, state)


@pytest.fixture(params=[*FACTORIES, *HOSTED])
def backend(request):
    return request.param


def staging(action_space=BOX):
    layout = Layout(BOX, action_space)
    return layout.time_step(layout.empty(3))


def start(policy, time_step, *, backend="torch", weights=(), greedy=False, device="cpu", seed=0):
    policy.traceable = backend in ("numpy", "numba")
    layout = WeightsLayout.of(policy)
    slots = [np.zeros(layout.nbytes, np.uint8) for _ in weights]
    for source, slot in zip(weights, slots, strict=True):
        WeightsPacker(layout).pack(source, slot)
    options = {"greedy": greedy, "device": device, "seed": seed}
    if backend in HOSTED:
        runner = HostedRunner(backend, policy, Layout(BOX, BOX), time_step, slots, **options)
    else:
        runner = Runner(policy, time_step, slots, **options, factories=FACTORIES[backend])
    assert runner.backend == backend
    return runner


def check_a_recurrent_run(**options):
    time_step = staging()
    runner = start(Recurrent(), time_step, weights=[Recurrent(10.0), Recurrent(20.0)], **options)
    runner.use_weights(0)
    runner.reset_state(np.arange(3))

    def step(observation):
        time_step.observation[:] = time_step.reward[:] = observation
        (action,), (last, reward) = runner.step()
        return action[:, 0].tolist(), last[:, 0].tolist(), reward.tolist()

    assert step(1) == ([11, 11, 11], [0, 0, 0], [2, 2, 2])
    runner.use_weights(1)
    assert step(2) == ([13, 13, 13], [1, 1, 1], [4, 4, 4])
    runner.reset_state(np.array([1]))
    assert step(3) == ([16, 23, 16], [2, 0, 2], [6, 6, 6])
    runner.use_weights(0)
    runner.reset_state(np.array([0, 2]))
    assert step(4) == ([14, 27, 14], [0, 3, 0], [8, 8, 8])


def test_state_is_carried_recorded_and_reset_with_the_current_weights(backend):
    check_a_recurrent_run(backend=backend)


@pytest.mark.parametrize("device", ["lazy", "cuda"])
@pytest.mark.parametrize("backend", ["torch", *HOSTED])
def test_acting_on_another_device(backend, device):
    check_a_recurrent_run(device=device, backend=backend)


def test_greedy_acts_with_predict_step(backend):
    time_step = staging()
    runner = start(Recurrent(), time_step, backend=backend, greedy=True)
    time_step.observation[:] = 0.5
    assert (runner.step()[0][0] == -0.5).all()


def test_the_seed_alone_decides_the_noise(backend):
    def actions(seed):
        torch.seed()
        policy = Answer(lambda time_step, state: AlgStep(torch.randn_like(time_step.observation)))
        runner = start(policy, staging(), backend=backend, seed=seed)
        return np.array([runner.step()[0][0].copy() for _ in range(100)])

    assert (actions(1) == actions(1)).all()
    assert (actions(1) != actions(2)).all()
    assert len(np.unique(actions(1))) == 600


def test_results_do_not_change_when_the_inputs_are_refilled(backend):
    time_step = staging()
    policy = Answer(lambda time_step, state: AlgStep(time_step.observation, info=time_step.prev_action[:, 0]))
    (action,), (info,) = start(policy, time_step, backend=backend).step()
    time_step.observation[:] = time_step.prev_action[:] = 1
    assert not action.any() and not info.any()


def test_a_policy_may_change_its_inputs_and_state_in_place():
    def step(time_step, state):
        return AlgStep(time_step.observation.view(-1).add_(1).view(3, 2), state.add_(1))

    time_step = staging()
    runner = start(Answer(step, torch.zeros), time_step)
    for count in range(3):
        (action,), (state,) = runner.step()
        assert (action == 1).all() and (state == count).all() and not time_step.observation.any()


def test_a_swap_reaches_a_buffer_that_the_policy_has_replaced():
    class Counting(Policy):
        def rollout_step(self, time_step, state):
            self.env_steps = self.env_steps + 1
            return AlgStep(self.env_steps.expand(3, 2))

    runner = start(Counting(), staging(), weights=[Counting(), Counting()])
    for slot in range(2):
        runner.use_weights(slot)
        assert [runner.step()[0][0][0, 0] for _ in range(2)] == [1, 2]


def test_a_traceable_policy_that_numpy_cannot_follow_acts_in_torch():
    time_step = staging()
    policy = Answer(
        lambda step, state: AlgStep(step.observation + 1 if step.reward.any() else step.observation)
    )
    policy.traceable = True
    runner = Runner(policy, time_step)
    assert runner.backend == "torch" and "__bool__" in runner.fallback_reason
    time_step.reward[:] = 1
    assert (runner.step()[0][0] == 1).all()


def test_a_runner_that_fails_its_trial_is_passed_over():
    class Broken(LateRunner):
        def submit(self):
            raise OSError("no server")

    policy = Answer(lambda step, state: AlgStep(step.observation))
    runner = Runner(policy, staging(), factories=[lambda parts: None, Broken])
    assert (runner.backend, runner.fallback_reason) == ("torch", "no server")
    assert Runner(policy, staging(), factories=[Broken, LateRunner]).backend == "late"


@pytest.mark.filterwarnings("error")
def test_overflow_and_nan_are_as_silent_as_in_torch(backend):
    policy = Answer(
        lambda step, state: AlgStep(
            (step.observation + 99).exp() * policy.iteration.log(), info=step.reward / 0
        )
    )
    runner = start(policy, staging(), backend=backend, weights=[policy])
    runner.use_weights(0)
    (action,), (info,) = runner.step()
    assert np.isneginf(action).all() and np.isnan(info).all()
    assert np.geterr()["over"] == "warn"


def test_the_weights_may_be_those_of_a_module_within_the_policy():
    policy = Answer(lambda time_step, state: AlgStep(policy.module(time_step.observation)))
    policy.module, trained = nn.Linear(2, 2), nn.Linear(2, 2)
    layout = WeightsLayout.of(policy.module)
    slot = np.zeros(layout.nbytes, np.uint8)
    WeightsPacker(layout).pack(trained, slot)
    runner = Runner(policy, staging(), [slot], module=policy.module)
    runner.use_weights(0)
    assert (runner.step()[0][0] == trained.bias.detach().numpy()).all()


def test_dropout_is_off(backend):
    policy = Answer(lambda time_step, state: AlgStep(policy.dropout(time_step.observation + 1)))
    policy.dropout = nn.Dropout(0.9)
    assert (start(policy, staging(), backend=backend).step()[0][0] == 1).all()


@pytest.mark.parametrize("grip", [torch.ones(3).bfloat16(), np.ones(3), [1, 1, 1], 1])
def test_action_leaves_come_as_arrays_in_the_order_of_the_space(grip):
    policy = Answer(lambda time_step, state: AlgStep({"grip": grip, "arm": time_step.observation}))
    arm, grip = start(policy, staging(PAIR)).step()[0]
    assert arm.shape == (3, 2)
    assert isinstance(grip, np.ndarray) and (grip == 1).all()


@pytest.mark.parametrize(
    ("action_space", "output", "message"),
    [
        (PAIR, {"arm": torch.zeros(3, 2)}, "gave action/arm, but no action/grip"),
        (PAIR, torch.zeros(3, 2), "gave action, but no action/arm"),
        (spaces.Tuple([BOX, BOX]), torch.zeros(3, 2), "gave action, but no action/0"),
        (BOX, (torch.zeros(3, 2), None), "gave action/0, action/1, but no action"),
    ],
)
def test_an_action_of_another_structure_is_named(action_space, output, message):
    with pytest.raises(UnrollerError, match=message):
        start(Answer(lambda time_step, state: AlgStep(output)), staging(action_space))


def test_probe_gives_the_specs_of_what_is_recorded():
    float32 = np.dtype(np.float32)
    assert probe(Recurrent(), staging(), False) == (
        ArraySpec((2,), float32),
        {"reward": ArraySpec((), float32)},
    )
    assert probe(Recurrent(), staging(), True) == (ArraySpec((2,), float32), ())
    short = Answer(lambda time_step, state: AlgStep(time_step.observation, info=time_step.reward.bfloat16()))
    assert probe(short, staging(), False) == ((), ArraySpec((), float32))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (torch.zeros(3, 2), "Answer.rollout_step returned a Tensor. It must return AlgStep"),
        (AlgStep(0, info={"entropy": torch.zeros(())}), r"info/entropy has shape \(\).*batch, of size 3"),
        (AlgStep(0, info={"note": "text"}), "info/note is of type str"),
        (AlgStep(0, state=(torch.zeros(1, 3, 4),)), r"state/0 has shape \(1, 3, 4\)"),
        (AlgStep(0, state=None), "state is of type NoneType"),
        (AlgStep(0, state=torch.zeros(3)), "must match initial_state"),
    ],
)
def test_probe_says_what_is_wrong_with_an_answer(answer, message):
    with pytest.raises(UnrollerError, match=message):
        probe(Answer(lambda time_step, state: answer), staging(), False)
