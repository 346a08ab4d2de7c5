"""Tries a policy and its runners on made-up observations before anything moves, and chooses the runner."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from alf_async.core.errors import AlfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import Array, Space, bounds, space_nest
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.unroll.policy.call import PolicyCall, leaf_paths, probe
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.runner import Answer, PolicyRunner, RunnerFactory, RunnerParts, TorchRunner

_SAMPLES = 6
# What a policy raises for a value, as opposed to a shape or a name.
_FOR_A_VALUE = (ValueError, AssertionError, ArithmeticError, IndexError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
# Two episodes, with how large the inputs of each step are.
_STEPS = [
    ("FIRST", 1),
    ("MID", 1),
    ("MID", 0.1),
    ("MID", 10),
    ("LAST", 1),
    ("FIRST", 3),
    ("MID", 1),
    ("MID", 1),
]
_WIDEST_RANGE = 1000  # wider bounds say nothing of the values
_POLL_SECONDS = 1.0
_DRAWS = {"rand", "randn", "randint", "normal", "uniform", "exponential", "bernoulli", "multinomial"}
_TRIAL_STEPS = 3


class Probed(NamedTuple):
    state_specs: Nest  # of ArraySpec, for what it records
    info_specs: Nest
    observation: Nest | None  # a batch on which it ran


def probe_until_accepted(policy: Policy, layout: Layout, size: int, greedy: bool) -> Probed:
    """A policy may refuse some observations, as one with an action mask does if nothing is allowed."""
    errors = []
    for rows in _made_up_rows(layout, size):
        try:
            return Probed(*probe(policy, layout.time_step(rows), greedy), layout.view(rows, "observation"))
        except AlfError:
            raise
        except Exception as error:
            errors.append(error)
    if faults := [error for error in errors if not isinstance(error, _FOR_A_VALUE)]:
        raise faults[0]
    logging.getLogger("alf_async").warning(
        "The policy refuses made-up observations (%.200r), so it is first tried on a real one. It acts "
        "through torch, and the `info` of its AlgStep is not recorded.",
        errors[0],
    )
    call = PolicyCall(policy, layout.time_step(rows), greedy, torch.device("cpu"))
    return Probed(call.specs("recorded state", policy.recorded_state(call.initial_state())), (), None)


def _made_up_rows(layout: Layout, size: int) -> Iterator[Rows]:
    """Their values lie near 0, near 1, and then at random."""
    yield (rows := layout.example(size))
    leaves, columns = space_nest(copy.deepcopy(layout.observation_space)), layout.view(rows, "observation")
    map_nest(lambda leaf, column: np.copyto(column, np.clip(1, *bounds(leaf)), "unsafe"), leaves, columns)
    yield rows
    map_nest(lambda leaf: leaf.seed(0), leaves)
    for _ in range(_SAMPLES):
        map_nest(lambda leaf, column: np.copyto(column, leaf.sample(), "unsafe"), leaves, columns)
        yield rows


class DiffersFromTorch(Exception):
    pass


def require_same_as_torch(factory: RunnerFactory, parts: RunnerParts, layout: Layout) -> None:
    """Compares actions, state and info, with the policy as it is and as it might be after training."""
    call = _CallWithoutChance(parts.call)
    # Copies, since the rows are the plant's.
    parts = parts._replace(call=call, time_step=layout.time_step(layout.example(call.batch_size)))
    random = np.random.default_rng(0)
    for weights in (contextlib.nullcontext(), _as_if_trained(call.policy, random)):
        with weights:
            runners = [TorchRunner(parts), factory(parts)]
            for step_type, scale in _STEPS:
                _vary(parts.time_step, layout, getattr(StepType, step_type), scale, random)
                expected, given = (_step(runner, parts.time_step) for runner in runners if runner)
                for kind, ours, theirs in zip(("action", "state or info"), expected, given, strict=True):
                    if len(ours) != len(theirs) or not all(map(_agree, ours, theirs)):
                        raise DiffersFromTorch(
                            f"on trial inputs, the faster path gave another {kind} than torch"
                        )


def wait_for_answer(runner: PolicyRunner) -> Answer:
    runner.submit()
    while (answer := runner.poll(_POLL_SECONDS)) is None:  # the watchdog has the time limit
        pass
    return answer


def _step(runner: PolicyRunner, time_step: TimeStep) -> list[list[Array]]:
    if time_step.step_type[0] == StepType.FIRST:
        runner.reset_state(np.arange(len(time_step.step_type)))
    return [[np.array(leaf) for leaf in part] for part in wait_for_answer(runner)]


def _agree(expected: Array, given: Array) -> bool:
    if expected.shape != given.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, given)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(given, expected, rtol=1e-3, atol=1e-5 + 1e-4 * largest, equal_nan=True)


def _vary(step: TimeStep, layout: Layout, step_type: int, scale: float, random: np.random.Generator) -> None:
    def fill(space: Space, array: Array) -> None:
        low, high = (np.asarray(bound, np.float64) for bound in bounds(space))
        near_zero = np.clip(0, low, high) + random.normal(0, scale, array.shape)
        narrow = high - low < _WIDEST_RANGE
        is_whole = array.dtype.kind != "f"
        anywhere = random.uniform(np.where(narrow, low, 0), np.where(narrow, high + is_whole, 0), array.shape)
        values = np.where(narrow, anywhere, near_zero)
        array[...] = np.clip(np.floor(values) if is_whole else values, low, high)

    map_nest(fill, space_nest(layout.observation_space), step.observation)
    map_nest(fill, space_nest(layout.action_space), step.prev_action)
    for array in [step.reward, *leaves(step.env_info)]:
        array[...] = random.normal(0, scale, array.shape)
    step.step_type[...], step.discount[...] = step_type, step_type != StepType.LAST


@contextlib.contextmanager
def _as_if_trained(policy: Policy, random: np.random.Generator) -> Iterator[None]:
    """New weights are often zeros and ones, and a new policy may not use its network at all."""
    weights = [each for each in policy.parameters() if each.is_floating_point()]
    counters = [each for name, each in policy.named_buffers() if name.endswith(("iteration", "env_steps"))]
    kept = [each.detach().clone() for each in (*weights, *counters)]
    try:
        for weight in weights:
            spread = 0.3 / max(weight[0].numel() if weight.dim() > 1 and len(weight) else 1, 1) ** 0.5
            weight.data += torch.tensor(random.normal(0, spread, weight.shape)).to(weight)
        for counter in counters:
            counter.data += 10**6
        yield
    finally:
        for each, value in zip((*weights, *counters), kept, strict=True):
            each.data.copy_(value)


class _CallWithoutChance(PolicyCall):
    """Runners have generators of their own, so here all draws are fixed. It records the whole state."""

    def __init__(self, call: PolicyCall) -> None:
        vars(self).update(vars(call), _first_paths={})
        with torch.no_grad():
            self._state_paths = leaf_paths(self.initial_state())

    def unchecked_initial_state(self) -> Nest:
        with _FixedDraws():
            return super().unchecked_initial_state()

    def run(self, time_step: TimeStep, state: Nest) -> AlgStep:
        with _FixedDraws():
            return super().run(time_step, state)

    def recorded_state(self, state: Nest) -> list[Any]:
        return [*super().recorded_state(state), *self.pick("state", state, self._state_paths)]


class _FixedDraws(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = np.random.default_rng(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.removesuffix("_").removesuffix("_like") not in _DRAWS:
            return result
        # Numbers that every kind of draw could give. Some draws are made in place.
        numbers = torch.tensor(self._numbers.uniform(0.05, 0.95, result.shape).tolist()).to(result.dtype)
        result = result.mul_(torch.tensor(0, dtype=result.dtype)).add_(numbers)
        # What went into the draw, such as a probability, must still show.
        given = [*args, *(kwargs or {}).values()][name.endswith(("_", "_like")) :]
        for each in given if result.is_floating_point() else []:
            if isinstance(each, torch.Tensor):
                result = result.add_(each)
        return result


def choose_runner(
    parts: RunnerParts, factories: Sequence[RunnerFactory], layout: Layout | None
) -> tuple[PolicyRunner, str | None]:
    """Returns the first of the factories' runners that works, or else torch's and why one did not.

    With a `layout` to make trial inputs from, it must also answer as torch does.
    """
    in_torch = _tried(TorchRunner(parts))  # whatever follows, so that a faulty policy fails in torch's words
    reason = None
    for factory in factories:
        try:
            if runner := factory(parts):
                if layout:
                    require_same_as_torch(factory, parts, layout)
                _tried(runner)
                if reason:
                    logging.getLogger("alf_async").warning("A runner was passed over: %s", reason)
                return runner, None
        except Exception as error:  # the policy ran in torch, so the fault is the runner's
            reason = reason or str(error) or type(error).__name__
    return in_torch, reason


def _tried(runner: PolicyRunner) -> PolicyRunner:
    for _ in range(_TRIAL_STEPS):
        wait_for_answer(runner)
    return runner
