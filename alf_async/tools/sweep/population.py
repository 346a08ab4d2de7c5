"""Runs a sweep as a population: all members train for an interval, and then the worst take after the best."""

import ast
import contextlib
import dataclasses
import logging
import math
import random
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.core.spaces import differences
from alf_async.runs.checkpoints import Checkpoints
from alf_async.runs.lineage import Lineage, Round, read_lineage
from alf_async.runs.ranking import ranking_figure
from alf_async.runs.saved_run import SavedRun
from alf_async.tools.sweep.checks import Needs
from alf_async.tools.sweep.display import rounded, score_of
from alf_async.tools.sweep.plan import (
    Axis,
    Integers,
    ListedValues,
    Reals,
    Setting,
    SweepPlan,
    Trial,
    parse_axes,
)
from alf_async.tools.sweep.trial_run import TrialRun
from alf_async.training.agent.agent import build_agent
from alf_async.training.agent.saved_policy import shapes_of
from alf_async.training.from_conf import load_run_conf

_FIX = "Members take each other's weights, so fix it with --conf_param, or sweep without --pbt_interval."
# No env is opened for a check, so networks are built for these.
_SEEN = spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 3), np.uint8), readings=spaces.Box(-1, 1, (3,)))
_OF_SEVERAL_AGENTS = (".self_play_pool", ".agent_policies")  # these change shapes only where there are agents
_ACTIONS = (spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
_SHARE = 0.25  # of the members: the best, and the worst
_FACTOR = 1.25  # on a logarithmic axis
_STEP = 0.1  # of the range, on any other
_CHANCE_OF_ANOTHER_CHOICE = 0.25
_logger = logging.getLogger("alf_async")


def require_one_shape(conf: str, conf_params: Sequence[str], trial: Trial, axes: Mapping[str, Axis]) -> None:
    """Tries each searched setting alone. What only an open env shows is refused at the first exchange."""
    for name, axis in axes.items():
        values = axis.values if isinstance(axis, ListedValues) else [repr(axis.low), repr(axis.high)]
        built = [_shapes(conf, [*trial.overrides(conf_params), f"{name}={value}"]) for value in values]
        known = [shapes for shapes in built if shapes is not None]
        if name.endswith(_OF_SEVERAL_AGENTS) or any(shapes != known[0] for shapes in known):
            raise ConfError(f"{name} changes the shape of a network. {_FIX}")


def _shapes(conf: str, overrides: Sequence[str]) -> dict[str, str] | None:
    with warnings.catch_warnings(action="ignore"):
        config = load_run_conf(conf, overrides).trainer  # which also refuses a bound that is out of range
    for actions in _ACTIONS:
        with contextlib.suppress(Exception):  # an algorithm of the user's may fit only its own env
            return shapes_of(build_agent(config, _SEEN, actions, 1).state_dict())
    return None


def inherit(member: Path, parent: Path) -> None:
    """Puts the parent's networks, statistics and optimizers into the member's newest checkpoint."""
    own, given = SavedRun.newest(member), SavedRun.newest(parent)
    if lines := differences(shapes_of(own.weights), shapes_of(given.weights), member.name, parent.name):
        raise ConfError(
            "\n  ".join(["A searched setting changes the shape of a network:", *lines]) + f"\n{_FIX}"
        )
    # Its next score must be of these weights under its new settings, which no episode so far is.
    counters = own.checkpoint["counters"] | {
        name: [] for name in ("recent_returns", "recent_lengths", "recent_ends", "own_episodes")
    }
    counters["floor"] = given.checkpoint["counters"].get("floor", {})  # It has judged the parent's weights.
    learned = {key: given.checkpoint[key] for key in ("agent", "optimizers")}
    Checkpoints(member).replace_newest(own.checkpoint | learned | {"counters": counters})


def choose_parents(
    scores: Mapping[str, float | None], failed: Collection[str], least_gap: float, generator: random.Random
) -> dict[str, str]:
    """Gives each member that is to be replaced one of the best. One with no score yet is left alone."""
    known = {name: score for name, score in scores.items() if score is not None and name not in failed}
    if not (ranked := sorted(known, key=lambda name: -known[name])):
        return {}
    count = max(int(_SHARE * len(scores)), 1)
    best, others = ranked[:count], ranked[count:]
    parents = {name: generator.choice(best) for name in [*sorted(failed), *others[-count:]]}

    def is_far_behind(name: str) -> bool:
        low, high = known[name], known[parents[name]]
        return high - low > least_gap * max(abs(low), abs(high))

    return {name: parent for name, parent in parents.items() if name in failed or is_far_behind(name)}


def perturbed(setting: Setting, axes: Mapping[str, Axis], generator: random.Random) -> Setting:
    """Each value stays within what was searched."""
    return {name: _moved(text, _as_range(axes[name]), generator) for name, text in sorted(setting.items())}


def _as_range(axis: Axis) -> Axis:
    """A list of floats marks out a range."""
    with contextlib.suppress(ValueError, SyntaxError):  # a reference, such as @SacAlgorithm
        values = list(map(ast.literal_eval, axis.values)) if isinstance(axis, ListedValues) else []
        if len(values) > 1 and {float} <= {*map(type, values)} <= {float, int}:
            low, high = float(min(values)), float(max(values))
            return Reals(low, high, is_log=0 < 10 * low <= high)
    return axis


def _moved(text: str, axis: Axis, generator: random.Random) -> str:
    if isinstance(axis, ListedValues):
        others = [value for value in axis.values if value != text]
        return generator.choice(others) if others and generator.random() < _CHANCE_OF_ANOTHER_CHOICE else text
    value = float(text)
    direction = 1 if value <= axis.low else -1 if value >= axis.high else generator.choice([-1, 1])
    step = _STEP * (axis.high - axis.low)
    if isinstance(axis, Integers):
        return str(min(max(int(text) + direction * math.ceil(step), axis.low), axis.high))
    value = value * _FACTOR**direction if axis.is_log else value + direction * step
    return repr(min(max(float(f"{value:.6g}"), axis.low), axis.high))


class Population:
    """No member runs while weights are copied, so fewer slots than members change nothing but the time."""

    def __init__(
        self, plan: SweepPlan, needs: Sequence[Needs], interval: int, info_key: str | None, least_gap: float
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
        """The round that is due ends at this many env steps."""
        rounds = self._lineage.rounds
        return min((rounds[-1].env_steps if rounds else 0) + self._lineage.interval, self._env_steps)

    def runs(self, sweep_dir: Path) -> list[TrialRun]:
        """Returns the runs of the round that is due."""
        runs = []
        for trial, needs in zip(self._plan.trials, self._needs, strict=True):
            trial = dataclasses.replace(trial, setting=self._lineage.setting(trial.name))
            run = TrialRun(
                self._plan, trial, dataclasses.replace(needs, goals={"env_steps": self._goal}), sweep_dir
            )
            run.command = self._plan.command(trial, sweep_dir, "alf_async.tools.sweep.member")
            run.command.append(f"--steps_to_spare={self._env_steps - self._goal}")
            runs.append(run)
        return runs

    def evolve(self, sweep_dir: Path, train: Callable[[list[TrialRun]], bool]) -> list[TrialRun]:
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

    def _conclude_round(self, runs: list[TrialRun]) -> None:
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
