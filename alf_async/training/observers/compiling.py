"""Gives a run compiled updates, as TrainerConfig.compile_updates asks."""

import logging
from itertools import takewhile

from alf_async.algorithms.algorithm import OffPolicyAlgorithm
from alf_async.core.layout import Rows
from alf_async.training.agent.agent import UNNAMED
from alf_async.training.compiling.updates import CompiledUpdates
from alf_async.training.ending import Ending
from alf_async.training.observer import Observer

# For each policy, which takes about a second to compile, and several on a slow machine.
_AMPLE_WARM_UP_SECONDS, _AMPLE_QUEUE_SECONDS = 3.0, 10.0

_logger = logging.getLogger("alf_async")


class UpdateCompiler(Observer):
    """Compiles during the warm-up if that costs no row, tick or update, and else before the plant moves."""

    def on_start(self) -> None:
        run, self._updates = self.run, {}
        for name, member in run.agent.members.items() if run.config.compile_updates else ():
            label = "Updates" if name == UNNAMED else f"The updates of {name!r}"
            is_forced = run.config.compile_updates is True
            if not isinstance(algorithm := member.algorithm, OffPolicyAlgorithm):
                if is_forced:
                    _logger.warning("%s are not compiled, because only off-policy ones can be.", label)
            elif reason := _reason_not_to(type(algorithm), is_forced):
                _logger.info("%s are not compiled, because %s.", label, reason)
            else:
                self._updates[name] = CompiledUpdates(algorithm, label)
        self._unprepared = list(self._updates)
        if not self._has_an_ample_warm_up():
            self._prepare()

    def _has_an_ample_warm_up(self) -> bool:
        run = self.run
        if (
            not (self._updates and run.config.async_unroll)
            or run.learner.ready
            or run.config.pretrain_updates
        ):
            return False
        row_seconds = run.unroller.options.step_interval / run.unroller.num_envs / len(self._updates)
        rows_per_step = max(member.rows_per_step for member in run.agent.members.values())
        warm_up_rows = (run.config.initial_collect_steps or 0) / rows_per_step - run.counters.env_steps
        return (
            warm_up_rows * row_seconds >= _AMPLE_WARM_UP_SECONDS
            and run.unroller.stats().queue_capacity * row_seconds >= _AMPLE_QUEUE_SECONDS
        )

    def on_rows(self, rows: Rows) -> None:
        self._prepare()

    def _prepare(self) -> None:
        while self._unprepared and not self.run.control.is_stopping:
            name, count = self._unprepared.pop(0), len(self._updates)
            place = f" of policy {count - len(self._unprepared)} of {count}" if count > 1 else ""
            _logger.info("Compiling the updates%s.", place)
            self._updates[name].prepare(self.run.learner.example_batch(name))

    def on_end(self, ending: Ending) -> None:
        for updates in self._updates.values():
            updates.close()


def _reason_not_to(kind: type[OffPolicyAlgorithm], is_forced: bool) -> str | None:
    if not kind.compiled_methods:
        return f"{kind.__name__} has no compiled_methods"
    subclasses = takewhile(lambda each: "compiled_methods" not in vars(each), kind.__mro__)
    members = [(name, member) for each in subclasses for name, member in vars(each).items()]
    if not is_forced and any(callable(member) and name != "__init__" for name, member in members):
        return (
            f"{kind.__name__} has methods of its own and does not declare compiled_methods. "
            "Declare them, or set TrainerConfig.compile_updates = True"
        )
    return None
