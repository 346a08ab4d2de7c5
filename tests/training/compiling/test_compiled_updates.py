"""A compiled update learns what the eager one does, and one that cannot be compiled goes on eagerly."""

import copy
import logging
import random
import threading
import types

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import VECTOR, build, random_batch, weights
from gymnasium import spaces
from internal.core import map_nest
from internal.training import CompiledUpdates
from torch import nn

from alf_async.algorithms import DqnAlgorithm, Progress, SacAlgorithm, Td3Algorithm, Update, XqcAlgorithm

BOX = spaces.Box(10, 14, (2,))
CHOICES = spaces.MultiDiscrete([2, 3])
CAMERA = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), gear=spaces.Discrete(3), joints=VECTOR)
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(5), joints=VECTOR)
DROQ = {"num_critics": 3, "critic_dropout": 0.1, "critic_layer_norm": True}
KINDS = {
    "xqc": (XqcAlgorithm, BOX, VECTOR, {}),
    "xqc_with_a_camera": (XqcAlgorithm, BOX, CAMERA, {}),
    "masked_mixed_xqc": (XqcAlgorithm, spaces.Tuple([BOX, CHOICES]), MASKED, {}),
    "sac": (SacAlgorithm, BOX, VECTOR, {"actor_update_period": 2}),
    "redq_droq": (SacAlgorithm, BOX, VECTOR, DROQ),
    "masked_discrete_sac": (SacAlgorithm, CHOICES, MASKED, {}),
    "td3_with_a_camera": (Td3Algorithm, BOX, CAMERA, {}),
    "dqn": (DqnAlgorithm, CHOICES, VECTOR, {"target_update_period": 2}),
    "masked_huber_dqn": (DqnAlgorithm, CHOICES, MASKED, {"huber_delta": 1.0}),
}


@pytest.fixture(autouse=True)
def all_messages(caplog):
    caplog.set_level(logging.INFO, "alf_async")


def make(kind, ctor=None, device="cpu", **more):
    usual_ctor, space, observation_space, options = KINDS[kind]
    algorithm = build(
        ctor or usual_ctor, space, observation_space, final_learning_rate=1e-5, **options, **more
    )
    for optimizer in algorithm.to(device).optimizers.values():
        # A bias before a batch norm has a gradient of 0 but for rounding, which Adam would turn into steps.
        optimizer.param_groups[0]["eps"] = 1e-4
    return algorithm, random_batch(space, observation_space, size=19, device=device)


def update_both(algorithms, batch, steps, atol=1e-4):
    for step in steps:
        results = []
        for algorithm in algorithms:
            torch.manual_seed(step)
            algorithm.follow_schedule(Progress(1, 1, step / 100))
            results.append(algorithm.update(batch._replace(reward=batch.reward + step % 3)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=atol)


def assert_learned_the_same(one, other, start):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=1e-3, atol=2e-5)
    with pytest.raises(AssertionError):  # so the tolerance is well below what these updates changed
        torch.testing.assert_close(one.state_dict(), start, rtol=1e-2, atol=2e-4)


def messages(caplog):
    return [record.getMessage() for record in caplog.records if "compiled" in record.getMessage()]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_and_a_hundred_updates_agree_with_eager_ones(caplog, kind):
    (eager, batch), (compiled, _) = make(kind), make(kind)
    start, generator = copy.deepcopy(compiled.state_dict()), torch.get_rng_state()
    CompiledUpdates(compiled).prepare(map_nest(lambda leaf: leaf.flip(0), batch))
    torch.testing.assert_close(compiled.state_dict(), start, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)

    update_both([eager, compiled], batch, [0])
    # After one step, Adam's first moment is a tenth of the gradient.
    moments = [[each.state_dict()["state"] for each in own.optimizers.values()] for own in (eager, compiled)]
    torch.testing.assert_close(*moments, rtol=1e-4, atol=1e-6)
    update_both([eager, compiled], batch, range(1, 6))
    assert_learned_the_same(compiled, eager, start)
    # Sooner or later rounding puts a unit on the other side of its ReLU, and two eager twins would part too.
    parts = list(zip(*([each, *each.optimizers.values()] for each in (eager, compiled)), strict=True))
    errors = []
    for step in range(6, 100):
        for part, source in parts:
            part.load_state_dict(copy.deepcopy(source.state_dict()))
        before = weights(eager)
        update_both([eager, compiled], batch, [step], atol=1e-2)
        errors.append(float((weights(compiled) - weights(eager)).norm() / (weights(eager) - before).norm()))
    assert max(errors) < 0.2 and np.median(errors) < 1e-3
    [message] = messages(caplog)
    assert message.startswith("Updates are compiled")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", ["xqc", "sac", "dqn"])
def test_a_method_that_was_not_prepared_is_compiled_as_it_is_called(caplog, kind, device):
    (eager, batch), (compiled, _) = make(kind, device=device), make(kind, device=device)
    start = copy.deepcopy(compiled.state_dict())
    compiled.lock = threading.Lock()  # so that there can be no copy to prepare with
    CompiledUpdates(compiled).prepare(batch)
    assert not messages(caplog)
    update_both([eager, compiled], batch, range(6))
    assert_learned_the_same(compiled, eager, start)
    assert [message[:20] for message in messages(caplog)] == ["Updates are compiled"]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda own: torch.optim.Adam(own, 1e-3),
        lambda own: torch.optim.AdamW(own, 1e-3, weight_decay=0.1, amsgrad=True),
        lambda own: torch.optim.SGD(own, 0.1, momentum=0.5),
    ],
    ids=["adam", "adamw", "sgd"],
)
def test_other_optimizers_and_clipped_gradients_agree_too(caplog, make_optimizer):
    class Own(DqnAlgorithm):
        def make_optimizers(self):
            return {"q": make_optimizer(self.policy.parameters())}

        def _update_network(self, batch):
            loss = (self._value(batch) - self._value_target(batch)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(self.policy.parameters(), 0.1)
            self.optimizers["q"].step()
            self.optimizers["q"].zero_grad(set_to_none=False)
            return Update({"loss": loss.detach()})

    (eager, batch), (compiled, _) = make("dqn", Own), make("dqn", Own)
    start = copy.deepcopy(compiled.state_dict())
    CompiledUpdates(compiled).prepare(batch)
    update_both([eager, compiled], batch, range(6))
    assert_learned_the_same(compiled, eager, start)
    assert [message[:20] for message in messages(caplog)] == ["Updates are compiled"]


class Habit(nn.Module):
    """An encoder that does something that a graph would leave out."""

    output_size = 3

    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.seen, self.generator = habit, 0, [], np.random.default_rng(0)
        self.register_buffer("mean", torch.zeros(3))
        self.others = types.SimpleNamespace(mean=0)

    def forward(self, observation):
        match self.habit:
            case "counts":
                self.calls += 1
            case "remembers":
                self.seen.append(1)
            case "rebinds":
                self.mean = self.mean * 0.9 + observation.mean(0)
            case "rebinds_its_data":
                self.mean.data = self.mean * 0.9 + observation.mean(0)
            case "rebinds_elsewhere":
                self.others.mean = self.others.mean + observation.mean(0)
            case "gathers_values":
                return observation * torch.tensor([observation.mean()])
            case "converts_values":
                return observation * torch.Tensor([observation.mean()])
            case "lists_indices":
                return observation[:, [observation[0].argmax(), 1, 2]]
            case "conjugates":
                return torch.complex(observation, observation).conj().clone().imag
            case "branches":
                return observation if observation.sum() > 0 else -observation
            case "selects":
                return observation - observation[observation > 0].mean()
            case "uses_numpy":
                return torch.from_numpy(np.sin(observation.numpy()))
            case "flips":
                return observation if random.random() < 2 else -observation
            case "jitters":
                return observation + torch.from_numpy(self.generator.random(3, np.float32))
            case "overwrites":
                return observation.clamp_(-0.5, 0.5)
        return observation


def assert_goes_on_eagerly(algorithm, batches, caplog, reason):
    for batch in batches:
        before = copy.deepcopy(list(algorithm.policy.parameters()))
        algorithm.update(batch)
        assert not all(map(torch.equal, before, algorithm.policy.parameters()))
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("Updates are not compiled, because") and reason in warning


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("counts", "Habit.calls is changed"),
        ("remembers", "Habit.seen is changed"),
        ("rebinds", "Habit.mean is changed"),
        ("rebinds_its_data", "Habit.mean is changed"),
        ("rebinds_elsewhere", "Habit.others is changed"),
        ("gathers_values", "a list of tensors"),
        ("converts_values", "__float__()"),
        ("lists_indices", "a list of tensors"),
        ("conjugates", "complex numbers"),
        ("branches", "test_compiled_updates.py:"),
        ("selects", "is not fixed"),
        ("uses_numpy", "numpy()"),
        ("flips", "random numbers outside torch"),
        ("jitters", "same constants"),
        ("overwrites", "changes its arguments in place"),
    ],
)
def test_what_a_graph_would_leave_out_keeps_the_update_eager(caplog, habit, reason):
    algorithm, batch = make("dqn", encoder_ctor=lambda _: Habit(habit))
    start = copy.deepcopy(algorithm.state_dict())
    CompiledUpdates(algorithm).prepare(batch)
    torch.testing.assert_close(algorithm.state_dict(), start, rtol=0, atol=0)
    assert not algorithm.optimizers["q"].state and algorithm.policy.network.encoder.others.mean == 0
    assert_goes_on_eagerly(algorithm, [batch] * 3, caplog, reason)
    eager, _ = make("dqn", encoder_ctor=lambda _: Habit(habit))
    for _ in range(3):
        eager.update(batch)
    torch.testing.assert_close(*(each.policy.network.encoder.mean for each in (algorithm, eager)))


class InParts(DqnAlgorithm):
    def update(self, batch):
        self.optimizers["q"].zero_grad()
        self._descend(batch)
        self._slow_down()
        return Update({})

    def _descend(self, batch):
        self._find_gradients(batch)
        self._step()

    def _find_gradients(self, batch):
        self._loss(batch).backward()

    def _loss(self, batch):
        return self._value(batch).square().mean()

    def _step(self):
        self.optimizers["q"].step()

    def _slow_down(self):
        self.optimizers["q"].param_groups[0]["lr"] *= 0.9


class WithAnotherLoss(InParts):
    def update(self, batch):
        self._value(batch).mean().backward()
        self._descend(batch)
        return Update({})

    def _step(self):
        super()._step()
        self.optimizers["q"].zero_grad()


@pytest.mark.parametrize(
    ("ctor", "method", "reason"),
    [
        (DqnAlgorithm, "update", "counts updates"),
        (InParts, "_descend", "Call zero_grad() in it"),
        (WithAnotherLoss, "_descend", "Call zero_grad() in it"),
        (InParts, "_find_gradients", "does not step"),
        (InParts, "_loss", "needs gradients"),
        (InParts, "_step", "uses gradients"),
        (InParts, "_slow_down", "sets an optimizer's rate"),
    ],
)
def test_a_method_that_cannot_stand_alone_is_refused(caplog, ctor, method, reason):
    (eager, batch), (algorithm, _) = make("dqn", ctor), make("dqn", ctor)
    algorithm.compiled_methods = (method,)
    CompiledUpdates(algorithm).prepare(batch)
    assert algorithm.updates.count == 0
    assert_goes_on_eagerly(algorithm, [batch] * 3, caplog, reason)
    for _ in range(3):
        eager.update(batch)
    torch.testing.assert_close(algorithm.state_dict(), eager.state_dict())


def test_what_the_caller_sets_up_for_one_method_holds_from_the_first_update(monkeypatch):
    class WithoutDropout(SacAlgorithm):
        def update(self, batch):
            _, *arguments = self._update_critics(batch)
            self.eval()
            metrics = self._update_actor(*arguments)
            self.train()
            return Update(metrics)

    monkeypatch.setattr(f"{CompiledUpdates.__module__}.monotonic", lambda: 0)
    (eager, batch), (compiled, _) = make("redq_droq", WithoutDropout), make("redq_droq", WithoutDropout)
    CompiledUpdates(compiled).prepare(batch)
    update_both([eager, compiled], batch, range(3))


CHANGES = [
    (lambda algorithm: setattr(algorithm, "_double", not algorithm._double), "_double"),
    (lambda algorithm: algorithm.train(not algorithm.training), "training"),
    (lambda algorithm: (own := next(algorithm.parameters())).requires_grad_(not own.requires_grad), "weight"),
    (lambda algorithm: (own := algorithm.optimizers["q"].param_groups[0]).update(eps=own["eps"] * 30), "'q'"),
    (lambda algorithm: algorithm.optimizers["q"].state.clear(), "optimizer 'q'"),
    (lambda algorithm: (own := algorithm.optimizers["q"]).load_state_dict(own.state_dict()), "optimizer 'q'"),
    (
        lambda algorithm: setattr(algorithm.target, "network", copy.deepcopy(algorithm.policy.network)),
        "changed",
    ),
    (lambda algorithm: setattr(algorithm.policy.epsilon, "data", torch.tensor(0.5)), "epsilon"),
    (lambda algorithm: algorithm.notes["gains"].__iadd__(1), "notes"),
]


@pytest.mark.parametrize(("change", "reason"), CHANGES)
def test_one_change_is_followed_and_a_second_ends_compiling(caplog, monkeypatch, change, reason):
    monkeypatch.setattr(f"{CompiledUpdates.__module__}.monotonic", iter(range(1000)).__next__)
    (eager, batch), (compiled, _) = make("dqn"), make("dqn")
    start, eager.notes, compiled.notes = (
        copy.deepcopy(eager.state_dict()),
        *({"gains": np.ones(2)} for _ in "ab"),
    )
    CompiledUpdates(compiled).prepare(batch)
    for warnings in (0, 0, 1):
        update_both([eager, compiled], batch, range(2))
        assert len(messages(caplog)) == 1 + warnings
        change(eager), change(compiled)
    assert_learned_the_same(compiled, eager, start)
    assert_goes_on_eagerly(compiled, [batch], caplog, reason)


def test_batches_of_changing_sizes_are_learned_from_eagerly(caplog):
    algorithm, batch = make("dqn")
    CompiledUpdates(algorithm).prepare(batch)
    batches = [map_nest(lambda leaf, size=size: leaf[:size], batch) for size in (5, 5, 7, 19)]
    assert_goes_on_eagerly(algorithm, batches, caplog, "change their shapes")
