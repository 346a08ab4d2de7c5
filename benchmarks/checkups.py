"""Evaluates a run that is off the clock at even intervals, and finds where its policy fell."""

import json
from collections.abc import Sequence

import alf_async as alf
from alf_async.training.observers.evaluation import Evaluation, SeparateEvaluator
from alf_async.unroll.realtime.machine import usable_cores
from alf_async.unroll.spec import UnrollSpec

FILE = "checkups.json"  # It has the env steps and the mean greedy return of each evaluation.


@alf.configurable
class Checkups(SeparateEvaluator):
    """The run waits for each evaluation, so they come at the same steps however busy the machine is."""

    def __init__(self, count: int = 10) -> None:
        self._count, self._results = count, list[tuple[int, float]]()

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        super().__init__(self._note, spec, spec.options.seed + 1, usable_cores())
        return spec

    def on_iteration(self) -> None:
        """The first is of the untrained policy, and the last comes when the run ends."""
        done, run = len(self._results), self.run
        if done < self._count and run.counters.env_steps >= done / self._count * run.config.num_env_steps:
            self._begin()
            while self._evaluation and not run.control.is_stopping:
                self._poll(timeout=0.1)

    def _note(self, evaluation: Evaluation) -> None:
        self._results.append((evaluation.env_steps, self.run.counters.eval_return))
        (self.run.folder.path / FILE).write_text(json.dumps(self._results))


def falls(checkups: Sequence[Sequence[float]]) -> list[tuple[float, float, float]]:
    """Returns the step, the return and the best before it, for each fall in the run's second half.

    A fall is under half of the best before it. Where the untrained policy's return is negative, the half is
    measured from that return, and not from 0.
    """
    steps, returns = zip(*checkups, strict=True)
    floor = min(returns[0], 0)
    return [
        (step, returns[index], best)
        for index, step in enumerate(steps)
        if index and step >= steps[-1] / 2 and returns[index] < (floor + (best := max(returns[:index]))) / 2
    ]
