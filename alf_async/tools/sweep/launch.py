"""One launch of a sweep, from the flags to the exit code."""

import contextlib
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.shell import shell_line
from alf_async.runs.folder import new_root_dir, read_summary
from alf_async.runs.requests import Inbox
from alf_async.tools.sweep import folder
from alf_async.tools.sweep.checks import Needs, check_effect, check_names, check_sharing, check_trial
from alf_async.tools.sweep.display import SweepDisplay, closing_text, halts, tally
from alf_async.tools.sweep.plan import (
    SweepPlan,
    draw,
    grid,
    lines_by_name,
    make_trials,
    parse_axes,
    parse_seeds,
)
from alf_async.tools.sweep.population import Population, require_same_kind
from alf_async.tools.sweep.scheduler import Scheduler
from alf_async.tools.sweep.shares import Share, machine_shares
from alf_async.tools.sweep.trial_run import TrialRun, note_reported, require_no_unreported_halt
from alf_async.training.ending import DONE, FAILED, REFUSED
from alf_async.training.terminal.console import log_to_console, say
from alf_async.training.terminal.signals import Signals

_QUICK_TO_CHECK = 200  # runs; each takes about 15 ms

_logger = logging.getLogger("alf_async")


class SweepFlags(NamedTuple):
    """The command's flags."""

    conf: str
    conf_param: Sequence[str] = ()
    search: Sequence[str] = ()
    samples: int | None = None
    search_seed: int = 0
    seeds: str = "1"
    max_parallel: int = 1
    root_dir: str | None = None
    dry_run: bool = False
    allow_changed_conf: bool = False
    pbt_interval: int | None = None
    pbt_info_key: str | None = None
    pbt_gap: float = 0.05


def launch(flags: SweepFlags, signals: Signals) -> int:
    console, sweep = log_to_console(), None
    try:
        sweep = Sweep(flags)
        return sweep.rehearse() if flags.dry_run else sweep.run(signals, console)
    except AlfError as error:
        _logger.error("%s", error)
        return REFUSED if isinstance(error, ConfError) and not (sweep and sweep.has_started) else FAILED


class Sweep:
    def __init__(self, flags: SweepFlags) -> None:
        """Plans and checks the sweep, and writes nothing."""
        self._flags = flags
        self.has_started = False  # a run, so that the plant may have moved
        self._given_dir = Path(os.path.expanduser(flags.root_dir)) if flags.root_dir else None
        self._earlier = folder.read_plan(self._given_dir) if self._given_dir else None
        self._plan, self._needs = _make_plan(flags, self._earlier)
        interval, key, gap = flags.pbt_interval, flags.pbt_info_key, flags.pbt_gap
        self._population = Population(self._plan, self._needs, interval, key, gap) if interval else None

    def rehearse(self) -> int:
        sweep_dir = self._given_dir or Path("runs", f"{self._name}-DATE")
        runs, shares = self._prepare(sweep_dir)
        lines = [f"# {self._headline(runs, shares)}"]
        lines += [f"# Share {number}: {share}" for number, share in enumerate(shares, 1)]
        for run in self._population.runs(sweep_dir) if self._population else runs:
            lines.append(f"# Done: {run.trial.name}" if run.state == "done" else shell_line(*run.command))
        say("\n".join(lines))
        return DONE

    def run(self, signals: Signals, console: Console) -> int:
        sweep_dir = self._given_dir or new_root_dir(self._name)
        with folder.locked(sweep_dir):
            if folder.read_plan(sweep_dir) != self._earlier:
                raise ConfError(f"Another sweep has just changed {sweep_dir}. Run the command again.")
            if self._earlier:
                folder.wait_for_old_runs(sweep_dir, self._earlier)
            try:
                runs, shares = self._prepare(sweep_dir)
            except ConfError:
                with contextlib.suppress(OSError):
                    sweep_dir.rmdir()  # only if it is empty
                raise
            require_no_unreported_halt((run.folder, run.needs.plant is not None) for run in runs)
            folder.write_plan(sweep_dir, self._plan)
            _logger.info("Sweeping in %s: %s", sweep_dir, self._headline(runs, shares))
            if any(needs.plant for needs in self._needs):
                # Suspending the sweep would leave the plants moving, with no key that stops them.
                signals.defer_suspension(lambda: os.kill(os.getpid(), signal.SIGINT))
            inbox = Inbox([sweep_dir])

            def train(runs: list[TrialRun]) -> bool:
                (scheduler := Scheduler(runs, shares, signals, inbox)).run(SweepDisplay(console, runs))
                self.has_started |= any(run.share for run in runs)
                return not scheduler.is_cut_short

            if self._population:
                runs = self._population.evolve(sweep_dir, train)
            else:
                train(runs)
            unsafe = [run for run in runs if run.halt and run.halt.may_be_moving]
            inbox.answer_the_rest(
                not unsafe, "\n".join([f"The sweep has ended. {tally(runs)}", *halts(runs)])
            )
        say("\n" + closing_text(runs, sweep_dir, self._flags.pbt_info_key))
        if unsafe:
            if signals.received != signal.SIGHUP:  # after which nobody reads the terminal
                for run in unsafe:
                    note_reported(run.folder)
            return FAILED
        if signals.received:
            return 128 + signals.received
        return DONE if all(run.state == "done" for run in runs) else FAILED

    @property
    def _name(self) -> str:
        return f"{Path(self._plan.conf).stem}-sweep"

    def _prepare(self, sweep_dir: Path) -> tuple[list[TrialRun], list[Share]]:
        plan = self._plan
        if self._earlier:
            self._require_continuation(self._earlier, sweep_dir)
        require_same_kind(sweep_dir, self._population)
        runs = [
            TrialRun(plan, trial, needs, sweep_dir)
            for trial, needs in zip(plan.trials, self._needs, strict=True)
        ]
        to_do = [run.needs for run in runs if run.state != "done"]
        # The last runs of a resumed sweep get no more cores than those before them did.
        shares = machine_shares(min(self._flags.max_parallel, len(runs)))[: len(to_do)]
        for warning in (*check_effect(self._needs), *check_sharing(to_do, shares)):
            _logger.warning("%s", warning)
        return runs, shares

    def _require_continuation(self, earlier: SweepPlan, sweep_dir: Path) -> None:
        """Runs that have taken steps must stay in the sweep, and comparable with those to come."""
        begun = [
            trial.name for trial in earlier.trials if read_summary(sweep_dir / trial.name).get("env_steps")
        ]
        if lost := sorted(set(begun) - {trial.name for trial in self._plan.trials}):
            raise ConfError(
                f"The search leaves out {len(lost)} of the runs in {sweep_dir}, such as {lost[0]}:\n  "
                + "\n  ".join(self._plan.search_changes(earlier))
                + "\nA sweep can gain values, seeds and samples. For another search, use a new root_dir."
            )
        changes = "\n  ".join(self._plan.conf_changes(earlier))
        if begun and changes and self._flags.allow_changed_conf:
            _logger.warning("The runs go on under a changed conf:\n  %s", changes)
        elif begun and changes:
            raise ConfError(
                f"The conf is not the one that the runs in {sweep_dir} were trained with:\n  {changes}\n"
                "Undo that, use a new root_dir, or add --allow_changed_conf if they stay comparable."
            )

    def _headline(self, runs: Sequence[TrialRun], shares: Sequence[Share]) -> str:
        settings, seeds = len({run.trial.number for run in runs}), len({run.trial.seed for run in runs})
        to_do = sum(run.state != "done" for run in runs)
        size = f"{settings} setting{'s' * (settings > 1)} x {seeds} seed{'s' * (seeds > 1)}"
        return f"{size}, {to_do} to run, {len(shares)} at a time." if to_do else f"{size}, all done."


def _make_plan(flags: SweepFlags, earlier: SweepPlan | None) -> tuple[SweepPlan, list[Needs]]:
    axes, seeds = parse_axes(flags.search), parse_seeds(flags.seeds.strip())
    check_names(axes, flags.conf_param)
    settings = draw(axes, flags.samples, flags.search_seed) if flags.samples else grid(axes)
    trials = make_trials(settings, seeds, earlier.trials if earlier else [])
    if len(trials) > _QUICK_TO_CHECK:
        _logger.info("Checking the confs of %s runs.", f"{len(trials):,}")
    needs = []
    for trial in trials:
        with contextlib.chdir("."):  # and back, wherever the conf goes
            needs.append(check_trial(flags.conf, flags.conf_param, trial))
    plan = SweepPlan(
        conf=flags.conf,
        conf_params=list(flags.conf_param),
        conf_lines=lines_by_name({path: text for each in needs for path, text in each.texts.items()}),
        search=list(flags.search),
        samples=flags.samples,
        search_seed=flags.search_seed,
        trials=trials,
    )
    return plan, needs
