"""Runs a sweep as a population: all members train for an interval, and then the worst take after the best."""

import dataclasses
import logging
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.storage.checkpoints import Checkpoints
from alf_async.storage.lineage import Lineage, Round, read_lineage
from alf_async.sweeping.checks import Needs
from alf_async.sweeping.display import rounded
from alf_async.sweeping.evolution import choose_parents, perturbed
from alf_async.sweeping.inheritance import inherit, require_one_shape
from alf_async.sweeping.plan import Plan
from alf_async.sweeping.results import score_of
from alf_async.sweeping.run import Run
from alf_async.sweeping.search import parse_axes
from alf_async.training.ranking import ranking_figure

_logger = logging.getLogger("alf_async")


class Population:
    """No member runs while weights are copied, so fewer slots than members change nothing but the time."""

    def __init__(
        self, plan: Plan, needs: Sequence[Needs], interval: int, info_key: str | None, least_gap: float
    ) -> None:
        self._plan, self._needs, self._least_gap = plan, needs, least_gap
        self._axes = parse_axes(plan.search)
        self._lineage = Lineage(interval, info_key, {trial.name: trial.setting for trial in plan.trials})
        self._env_steps = needs[0].goals.get("env_steps", 0)
        if len(needs) < 2:
            raise ConfError("A population needs at least two runs. Add --search, --samples or --seeds.")
        if any(each.goals != {"env_steps": self._env_steps} for each in needs):
            raise ConfError(
                "A population needs one TrainerConfig.num_env_steps for all, and no num_iterations."
            )
        if interval >= self._env_steps:
            raise ConfError(
                f"--pbt_interval must be below num_env_steps, {self._env_steps:,}, to have an effect."
            )
        if info_key and not all(info_key in each.info_keys for each in needs):
            raise ConfError(
                f"--pbt_info_key is {info_key!r}. Add that number to create_environment.info_keys."
            )
        require_one_shape(plan.conf, plan.conf_params, plan.trials[0], self._axes)

    def continue_from(self, stored: Lineage | None) -> None:
        if stored and stored.rounds:
            if dataclasses.replace(stored, rounds=[], has_copied=True) != self._lineage:
                key = f" --pbt_info_key {shell_line(stored.info_key)}" * bool(stored.info_key)
                raise ConfError(
                    f"This population has {len(stored.first_settings)} members and --pbt_interval "
                    f"{stored.interval}{key}. Resume it with those, or use a new root_dir."
                )
            self._lineage = stored

    @property
    def _goal(self) -> int:
        """The env steps at the end of the round that is due."""
        rounds = self._lineage.rounds
        return min((rounds[-1].env_steps if rounds else 0) + self._lineage.interval, self._env_steps)

    def runs(self, sweep_dir: Path) -> list[Run]:
        """Those of the round that is due."""
        runs = []
        for trial, needs in zip(self._plan.trials, self._needs, strict=True):
            trial = dataclasses.replace(trial, setting=self._lineage.setting(trial.name))
            run = Run(
                self._plan, trial, dataclasses.replace(needs, goals={"env_steps": self._goal}), sweep_dir
            )
            run.command = self._plan.command(trial, sweep_dir, "alf_async._member")
            run.command.append(f"--steps_to_spare={self._env_steps - self._goal}")
            runs.append(run)
        return runs

    def evolve(self, sweep_dir: Path, train: Callable[[list[Run]], bool]) -> list[Run]:
        """`train` sees a round's runs to their ends, and says whether to go on. Returns the last ones."""
        self._lineage.write(sweep_dir)
        while True:
            self._copy_weights(sweep_dir)
            runs, is_last = self.runs(sweep_dir), self._goal == self._env_steps
            _logger.info("Training the population up to step %s.", f"{self._goal:,}")
            goes_on, states = train(runs), {run.state for run in runs}
            if is_last:
                return runs
            if not (goes_on and {"done"} <= states <= {"done", "failed"}):
                for run in runs:
                    run.state = "stopped" if run.state == "done" else run.state
                return runs
            self._conclude_round(runs)
            self._lineage.write(sweep_dir)

    def _conclude_round(self, runs: list[Run]) -> None:
        lineage = self._lineage
        figure = ranking_figure(run.summary for run in runs if run.state == "done")
        scores = {run.trial.name: score_of(run, figure, lineage.info_key) for run in runs}
        # One that failed before its first checkpoint has nothing to put weights into, and is tried again.
        failed = {run.trial.name for run in runs if run.state == "failed" and Checkpoints(run.folder).paths()}
        generator = random.Random(f"{self._plan.search_seed} {self._goal}")
        parents = choose_parents(scores, failed, self._least_gap, generator)
        settings = {
            name: perturbed(lineage.setting(parent), self._axes, generator)
            for name, parent in parents.items()
        }
        for name, parent in parents.items():
            own, theirs = (
                f"{rounded(score)}" if (score := scores[each]) is not None else "failed"
                for each in (name, parent)
            )
            changes = ", ".join(f"{key} = {value}" for key, value in settings[name].items()) or "its settings"
            _logger.info("%s (%s) takes the weights of %s (%s), with %s.", name, own, parent, theirs, changes)
        if all(score is None for score in scores.values()):
            _logger.warning("No member has a score yet, so none is replaced. Is --pbt_interval long enough?")
        lineage.rounds.append(Round(self._goal, scores, parents, settings))
        lineage.has_copied = False

    def _copy_weights(self, sweep_dir: Path) -> None:
        """After a kill it is done again, to the same effect: no parent changes meanwhile."""
        if not (lineage := self._lineage).has_copied:
            for name, parent in lineage.rounds[-1].parents.items():
                inherit(sweep_dir / name, sweep_dir / parent)
            lineage.has_copied = True
            lineage.write(sweep_dir)


def require_same_kind(sweep_dir: Path, population: Population | None) -> None:
    if population:
        population.continue_from(read_lineage(sweep_dir))
    elif lineage := read_lineage(sweep_dir):
        raise ConfError(f"{sweep_dir} holds a population. Resume it with --pbt_interval {lineage.interval}.")
