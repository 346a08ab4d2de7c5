"""A base policy that runs in the background, under a correction that runs in the tick."""

from collections.abc import Callable
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves, map_nest, map_with_path
from alf_async.core.spaces import Array
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.unroll.inference.chunks import ActionPlan, ChunkRunner, with_committed
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.base_actions import Base, as_base
from alf_async.unroll.plant.gate import batch_writers
from alf_async.unroll.plant.writer import pick_leaf
from alf_async.unroll.policy.call import to_numpy
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.runner import Answer, PolicyRunner


class BaseAsPolicy(Policy):
    """Presents a base as a Policy, with one controller for each env."""

    def __init__(self, base: Any, layout: Layout, size: int) -> None:
        super().__init__()
        rows = layout.example(size)
        self._time_step = layout.time_step(rows)
        self._controllers = [as_base(base)(layout, rows[index : index + 1]) for index in range(size)]

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        map_nest(lambda column, tensor: np.copyto(column, to_numpy(tensor)), self._time_step, time_step)
        answers = [control() for control in self._controllers]
        return AlgStep(
            map_with_path(
                lambda path, _: np.stack(
                    [to_numpy(pick_leaf("base_policy's action", answer, path)) for answer in answers]
                ),
                time_step.prev_action,
            )
        )


class OverSlowBase:
    """A PolicyRunner that puts the base's next action into the rows, which `correction` then answers."""

    def __init__(self, base: ChunkRunner, correction: PolicyRunner, layout: Layout, rows: Rows) -> None:
        self._base, self._correction, self._sequence = base, correction, rows["sequence"]
        self._writers = batch_writers("base_policy's action", layout, rows, "base_action")
        self._base_actions, self._is_corrected = leaves(layout.view(rows, "base_action")), False
        self.name, self.use_weights = f"background and {correction.name}", correction.use_weights

    def start(self, seed: int | None) -> None:
        self._base.start(seed)
        self._correction.start(seed)

    def reset_state(self, envs: Array) -> None:
        self._base.reset_state(envs)
        self._correction.reset_state(envs)

    def show_base(self) -> None:
        """Writes the base's action into rows that end an episode, for which the runner is not asked."""
        self._write(self._base.plan.actions_at(self._sequence))

    def submit(self) -> None:
        self._base.submit()
        self._is_corrected = False

    def poll(self, seconds: float) -> Answer | None:
        if not self._is_corrected:
            if (planned := self._base.poll(seconds)) is None:
                return None
            self._write(planned.actions)
            self._correction.submit()
            self._is_corrected = True
        answer, plan = self._correction.poll(seconds), self._base.plan
        # Nothing is added to a safe action, or to a person's.
        is_final = plan.lacks if plan.falls_back_on_rest else ~plan.is_made
        if answer and is_final.any():
            actions = [np.array(action) for action in answer.actions]
            for action, base_action in zip(actions, self._base_actions, strict=True):
                action[is_final] = base_action[is_final]
            return answer._replace(actions=actions)
        return answer

    def _write(self, actions: list[Array]) -> None:
        for write, action in zip(self._writers, actions, strict=True):
            write(action)


def base_for_stored_rows(options: UnrollOptions) -> Any:
    """Returns the base with which to compute the base actions of stored rows."""
    return _SlowBaseInline(options) if options.has_slow_base else options.base_policy


class _SlowBaseInline(Base):
    """Runs the slow base as if it answered at once. To save time, it asks only twice in a chunk's length."""

    depends_on_timing = True

    def __init__(self, options: UnrollOptions) -> None:
        self._options = options

    def __call__(self, layout: Layout, row: Rows) -> Callable[[], Nest]:
        options, length = self._options, self._options.chunk_length
        if not length:
            return as_base(options.base_policy)(layout, row)
        asked = with_committed(layout, length)
        plan, question = ActionPlan(layout, 1, options), asked.example(1)
        ask, time_step = as_base(options.base_policy)(asked, question), layout.time_step(row)
        time_step.env_info["committed"] = plan.committed
        env, step = np.zeros(1, np.int64), np.zeros(1, np.int64)
        stride = max(options.chunk_stride, length // 2)
        shapes = [(1, length, *spec.shape) for spec in leaves(layout.specs["action"])]

        def control() -> Nest:
            if time_step.step_type.item() == StepType.FIRST:
                plan.drop(env)
                step[:] = 0
            if step.item() % stride == 0:
                plan.show_committed(step)
                map_nest(np.copyto, asked.time_step(question), time_step)
                answer = ask()
                chunks = leaves(
                    map_with_path(lambda path, _: pick_leaf("action", answer, path), time_step.prev_action)
                )
                plan.adopt(env, [*map(_as_chunk, chunks, shapes)], step, step)
            actions = iter(plan.actions_at(step))
            step[:] += 1
            return map_nest(lambda _: next(actions), time_step.prev_action)

        return control


def _as_chunk(given: Any, shape: tuple[int, ...]) -> Array:
    if (chunk := to_numpy(given)).size != np.prod(shape):
        raise ConfError(
            f"base_policy gave actions of shape {chunk.shape}, and {option_name('chunk_length')} asks for "
            f"{shape[1:]}.",
            setting="base_policy",
        )
    return chunk.reshape(shape)
