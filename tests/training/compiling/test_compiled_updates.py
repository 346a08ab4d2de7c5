"""Real compilers are slow, so most graphs here are only traced, and run as they were recorded."""

import contextlib
import copy
import logging
import os
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from algorithms.off_policy_support import VECTOR, build, random_batch
from fakes import is_running, wait_until
from gymnasium import spaces
from internal.config import TrainerConfig
from internal.core import map_nest
from torch import nn

from alf_async.algorithms import DqnAlgorithm, Progress, SacAlgorithm, Td3Algorithm, XqcAlgorithm
from alf_async.training.compiling import updates as updates_module
from alf_async.training.compiling.build import trace
from alf_async.training.compiling.graphs import Built
from alf_async.training.compiling.state import NotCompilableError
from alf_async.training.compiling.updates import CompiledUpdates
from alf_async.training.observers.compiling import compiled_updates

pytestmark = pytest.mark.system

BOX = spaces.Box(10, 14, (2,))
CHOICES = spaces.MultiDiscrete([2, 3])
CAMERA = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), joints=VECTOR)
KINDS = {
    "xqc": (XqcAlgorithm, BOX, {}),
    "mixed-xqc": (XqcAlgorithm, spaces.Tuple([BOX, CHOICES]), {}),
    "sac": (SacAlgorithm, BOX, {"actor_update_period": 2}),
    "redq-droq": (SacAlgorithm, BOX, {"num_critics": 3, "critic_dropout": 0.1, "critic_layer_norm": True}),
    "discrete-sac": (SacAlgorithm, CHOICES, {}),
    "td3": (Td3Algorithm, BOX, {}),
    "dqn": (DqnAlgorithm, CHOICES, {"target_update_period": 2}),
}


class TracingCompiler:
    """Traces a copy, as the real one does, and builds nothing."""

    def __init__(self, job, gives_way):
        self.job = job

    def poll(self):
        state, arguments = copy.deepcopy((self.job.state, self.job.arguments))
        return {method: Built(*trace(state, method, given)) for method, given in arguments.items()}

    def close(self):
        pass


def interpreted(state, built):
    @torch.no_grad()
    def run(tensors):
        outputs = iter(built.path(*tensors, *(state.tensors[index] for index in built.used)))
        return map_nest(lambda is_tensor: next(outputs) if is_tensor else None, built.result)

    return run


@pytest.fixture
def only_traced(monkeypatch):
    monkeypatch.setattr(updates_module, "Compiler", TracingCompiler)
    monkeypatch.setattr(updates_module, "CpuGraph", interpreted)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "alf_async/updates"


def make(kind, observation_space=VECTOR, device="cpu", **more):
    ctor, space, options = KINDS[kind]
    algorithm = build(ctor, space, observation_space, final_learning_rate=1e-5, **options, **more).to(device)
    return algorithm, random_batch(space, observation_space, size=16, device=device)


def compile_now(algorithm, batch):
    updates = CompiledUpdates(algorithm, is_forced=True, gives_way=False)
    algorithm.update(batch)
    updates.advance(0)
    while updates.is_building:
        time.sleep(0.05)
        updates.advance(0)
    return updates


def learned(algorithm):
    return [algorithm.state_dict(), [each.state_dict() for each in algorithm.optimizers.values()]]


def assert_agrees_with_eager(kind, observation_space=VECTOR, device="cpu"):
    (eager, batch), (compiled, _) = (make(kind, observation_space, device) for _ in range(2))
    if kind == "xqc" and observation_space is CAMERA:
        # A bias before batch renorm has a gradient of 0 but for rounding, which Adam would turn into steps.
        compiled.optimizers["critic"].param_groups[0]["eps"] = 1e-5
    assert compile_now(compiled, batch).is_compiled
    for part, source in zip(*([each, *each.optimizers.values()] for each in (eager, compiled)), strict=True):
        part.load_state_dict(copy.deepcopy(source.state_dict()))
    before = copy.deepcopy(learned(compiled)[0])
    for step in range(6):
        results = []
        for algorithm in (eager, compiled):
            torch.manual_seed(step)
            algorithm.follow_schedule(Progress(1, 1, step / 6))
            results.append(algorithm.update(batch._replace(reward=batch.reward + step)))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(learned(compiled), learned(eager), rtol=1e-3, atol=2e-5)
    with pytest.raises(AssertionError):  # so the tolerance is well below what these updates changed
        torch.testing.assert_close(learned(compiled)[0], before, rtol=1e-2, atol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_update_agrees_with_the_eager_one(only_traced, kind):
    assert_agrees_with_eager(kind, CAMERA if kind in ("xqc", "td3") else VECTOR)


@pytest.mark.parametrize("kind", ["discrete-sac", "mixed-xqc", "dqn"])
def test_a_traced_update_under_an_action_mask_agrees_with_the_eager_one(only_traced, kind):
    assert_agrees_with_eager(kind, spaces.Dict(action_mask=spaces.MultiBinary(5), joints=VECTOR))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", ["xqc", "redq-droq", "td3", "dqn"])
def test_machine_code_agrees_with_the_eager_update_and_is_cached(cache, monkeypatch, kind):
    assert_agrees_with_eager(kind)
    if kind != "dqn":
        return
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert compile_now(*make(kind, learning_rate=0.1)).is_compiled
    assert not compile_now(*make(kind, huber_delta=1.0)).is_compiled
    [file] = cache.iterdir()
    file.write_bytes(file.read_bytes()[:1000])
    assert not compile_now(*make(kind)).is_compiled
    assert not file.exists()


@pytest.mark.parametrize("kind", ["xqc", "sac", "td3", "dqn"])
@pytest.mark.cuda
def test_a_cuda_graph_agrees_with_the_eager_update(kind):
    assert_agrees_with_eager(kind, device="cuda")


class Habit(nn.Module):
    """An encoder that does something that a graph would leave out."""

    output_size = 3

    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.seen, self.generator = habit, 0, [], np.random.default_rng(0)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, observation):
        match self.habit:
            case "counts":
                self.calls += 1
            case "remembers":
                self.seen.append(1)
            case "rebinds":
                self.mean = self.mean * 0.9 + observation.mean(0)
            case "branches":
                return observation if observation.sum() > 0 else -observation
            case "flips":
                return observation if random.random() < 2 else -observation
            case "jitters":
                return observation + torch.from_numpy(self.generator.random(3, np.float32))
        return observation


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("counts", "Habit.calls is changed"),
        ("remembers", "Habit.seen is changed"),
        ("rebinds", "Habit.mean is changed"),
        ("flips", "random numbers outside torch"),
        ("jitters", "same constants"),
    ],
)
def test_what_a_graph_would_leave_out_keeps_the_update_eager(only_traced, caplog, habit, reason):
    algorithm, batch = make("dqn", encoder_ctor=lambda _: Habit(habit))
    assert_goes_on_eagerly(compile_now(algorithm, batch), algorithm, batch, caplog, reason)


def assert_goes_on_eagerly(updates, algorithm, batch, caplog, reason):
    for _ in range(3):
        before = copy.deepcopy(list(algorithm.policy.parameters()))
        algorithm.update(batch)
        updates.advance(0)
        assert not all(map(torch.equal, before, algorithm.policy.parameters()))
    assert not updates.is_compiled
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("Updates are not compiled, because") and reason in warning


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda algorithm: setattr(algorithm, "_double", False), "_double"),
        (lambda algorithm: algorithm.eval(), "training"),
        (lambda algorithm: next(algorithm.parameters()).requires_grad_(False), "Linear.weight"),
        (lambda algorithm: algorithm.optimizers["q"].param_groups[0].update(eps=0.1), "optimizer 'q'"),
        (lambda algorithm: algorithm.optimizers["q"].state.clear(), "optimizer 'q'"),
        (
            lambda algorithm: setattr(algorithm.target, "network", copy.deepcopy(algorithm.policy.network)),
            "is changed",
        ),
        (lambda algorithm: setattr(algorithm.policy.epsilon, "data", torch.tensor(0.5)), "epsilon"),
        (lambda algorithm: algorithm.notes["gains"].fill(2), "notes"),
        (None, "shapes"),
    ],
)
def test_a_later_change_ends_the_use_of_a_graph(only_traced, caplog, change, reason):
    algorithm, batch = make("dqn")
    algorithm.notes = {"gains": np.ones(2)}
    updates = compile_now(algorithm, batch)
    assert updates.is_compiled
    if change:
        change(algorithm)
    else:
        batch = map_nest(lambda leaf: leaf[:5], batch)
    assert_goes_on_eagerly(updates, algorithm, batch, caplog, reason)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("no compiler", "Install no-such-compiler"), ("branches", "RuntimeError"), ("lock", "cannot be copied")],
)
def test_a_compiler_that_fails_says_why_once(cache, monkeypatch, caplog, request, fault, reason):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.syspath_prepend(request.config.rootpath)
    algorithm, batch = make("dqn", encoder_ctor=lambda _: Habit(fault))
    if fault == "lock":
        algorithm.lock = threading.Lock()
    assert_goes_on_eagerly(compile_now(algorithm, batch), algorithm, batch, caplog, reason)


@pytest.mark.parametrize(
    ("update_seconds", "idle_seconds", "run_seconds", "expected"),
    [
        (0.01, 0, 20, None),
        (0.01, 0, 60, "look"),
        (0.01, 0, 600, "build"),
        (0.01, 0, None, "build"),
        (0.01, 0.5, 600, None),  # the learner rests most of the time
        (0.5, 0, 6000, None),
    ],
)
def test_auto_compiles_where_it_pays(
    only_traced, monkeypatch, update_seconds, idle_seconds, run_seconds, expected
):
    now, jobs = [0.0], []

    class Timed(DqnAlgorithm):
        def _update_network(self, batch):
            now[0] += update_seconds

    monkeypatch.setattr(updates_module, "monotonic", lambda: now[0])
    monkeypatch.setattr(updates_module, "Compiler", lambda job, gives_way: jobs.append(job))
    algorithm = build(Timed, CHOICES)
    updates = CompiledUpdates(algorithm, is_forced=False, gives_way=False)
    while now[0] < 10 and not jobs:
        algorithm._update_network(torch.zeros(1))
        now[0] += idle_seconds
        updates.advance(now[0] / run_seconds if run_seconds else 0)
    assert [("look" if job.only_cached else "build") for job in jobs] == ([expected] if expected else [])


def test_a_seeded_sync_run_stays_eager_unless_it_asks():
    def compiles(**settings):
        return compiled_updates(TrainerConfig(**settings), make("dqn")[0], False) is not None

    assert compiles() and compiles(random_seed=1, async_unroll=True)
    assert compiles(random_seed=1, compile_updates=True)
    assert not compiles(random_seed=1) and not compiles(compile_updates=False)


def test_a_subclass_with_code_of_its_own_stays_eager_unless_it_asks():
    class Scheduled(DqnAlgorithm):
        def follow_schedule(self, progress):
            pass

    class Vouched(Scheduled):
        compiled_methods = DqnAlgorithm.compiled_methods

    assert compiled_updates(TrainerConfig(), build(Scheduled, CHOICES), False) is None
    assert compiled_updates(TrainerConfig(), build(Vouched, CHOICES), False)
    assert compiled_updates(TrainerConfig(compile_updates=True), build(Scheduled, CHOICES), False)


def test_an_algorithm_without_compiled_methods_is_told_so(runs):
    run = runs.train(compile_updates=True, num_env_steps=30).finish()
    assert run.output.count("CountingAlgorithm has no compiled_methods") == 1


@pytest.mark.parametrize("number", [2, 9], ids=["SIGINT", "SIGKILL"])
def test_no_stop_waits_for_the_compiler_and_none_leaves_it_running(runs, cache, number):
    run = runs.train("TrainerConfig.algorithm_ctor = @XqcAlgorithm", compile_updates=True)

    def compilers():
        """Of the trainer's spawned processes, only the compiler discards its output."""
        found = []
        for child in psutil.Process(run.process.pid).children():
            with contextlib.suppress(psutil.Error, OSError):  # some may end
                if os.getsid(child.pid) == child.pid and os.readlink(f"/proc/{child.pid}/fd/2") == os.devnull:
                    found.append(child.pid)
        return found

    [compiler] = run.wait_for(compilers, "the compiler started") and compilers()
    run.wait_for_steps(run.steps + 50).signal(number).finish(130 if number == 2 else -9)
    wait_until(lambda: not is_running(compiler), "the compiler ended")
    wait_until(lambda: "safe_stop" in run.log.events(), "the plant stopped")
    assert not list(cache.glob("*"))


def test_a_method_that_counts_updates_is_refused():
    algorithm, batch = make("dqn")
    algorithm.update(batch)
    with pytest.raises(NotCompilableError, match="counts updates"):
        trace(updates_module.UpdateState(algorithm), "update", (batch,))
