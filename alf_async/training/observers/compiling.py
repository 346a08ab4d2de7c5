"""Gives a run compiled updates, as TrainerConfig.compile_updates asks."""

import logging
from itertools import takewhile

from alf_async.algorithms.algorithm import Algorithm, Metrics, OffPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.training.compiling.updates import CompiledUpdates
from alf_async.training.ending import Ending
from alf_async.training.observer import Observer

_logger = logging.getLogger("alf_async")


class UpdateCompiler(Observer):
    def on_start(self) -> None:
        run, is_real_time = self.run, self.run.unroller.options.is_real_time
        self._updates = {
            name: updates
            for name, member in run.agent.members.items()
            if (updates := compiled_updates(run.config, member.algorithm, is_real_time))
        }

    def on_update(self, metrics: Metrics) -> None:
        for name, was_whole in self.run.learner.last_update.items():
            if name in self._updates:
                self._updates[name].advance(self.run.agent.members[name].stages.progress.fraction, was_whole)

    def on_end(self, ending: Ending) -> None:
        for updates in self._updates.values():
            updates.close()


def compiled_updates(
    config: TrainerConfig, algorithm: Algorithm, is_real_time: bool
) -> CompiledUpdates | None:
    mode = config.compile_updates
    # The moment of the switch depends on timing and changes the rounding, and such a run repeats exactly.
    is_repeatable = config.random_seed is not None and not config.async_unroll
    if mode is False or (mode == "auto" and (is_repeatable or _has_unvouched_code(type(algorithm)))):
        return None
    if isinstance(algorithm, OffPolicyAlgorithm) and algorithm.compiled_methods:
        return CompiledUpdates(
            algorithm, is_forced=mode is True, gives_way=is_real_time and not config.async_unroll
        )
    if mode is True:
        name = type(algorithm).__name__
        _logger.warning("Updates are not compiled, because %s has no compiled_methods.", name)
    return None


def _has_unvouched_code(kind: type) -> bool:
    """Says whether a subclass adds methods without declaring `compiled_methods` itself."""
    subclasses = takewhile(lambda each: "compiled_methods" not in vars(each), kind.__mro__)
    return any(
        callable(member) and name != "__init__" for each in subclasses for name, member in vars(each).items()
    )
