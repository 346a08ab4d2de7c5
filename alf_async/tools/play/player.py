"""Plays trained policies through the unroller that trained them, and tells each episode's return."""

import dataclasses
import logging
import os
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from alf_async.core.agents import PolicyAgents, agent_column
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.marks import successes
from alf_async.core.steps import StepType
from alf_async.runs.requests import Asking
from alf_async.tools.play.guard import PlayGuard
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.conf_checks import check_environment
from alf_async.training.control import Control
from alf_async.training.observers.recording import EpisodeRecording
from alf_async.training.session import Session
from alf_async.training.terminal.console import say
from alf_async.training.terminal.signals import Signals
from alf_async.training.wording import pace
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.plant.outcome import describe, is_worth_telling
from alf_async.unroll.realtime.machine import usable_cores
from alf_async.unroll.spec import UnrollSpec

_GATHER_SECONDS = 0.1
_SHOWN_EPISODES = 500

_logger = logging.getLogger("alf_async")


@dataclasses.dataclass(frozen=True)
class PlayRequest:
    """The flags that `play` and `match` share, which docs/reference/commands.md lists."""

    rate: float | None = None
    sample: bool = False
    window: bool = False
    record_file: Path | None = None
    record_dir: Path | None = None


class Playlist(Protocol):
    """The episodes to play: who acts in them, and what is told of them."""

    run: TrainedRun  # Its conf gives the env.
    root_dirs: list[Path]  # These are the folders of all the runs that take part.
    num_episodes: int

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec: ...

    def begin(self, unroller: UnrollerGroup, manner: str) -> Any:
        """Is called once the env is open, and returns the weights to act with."""

    def note(self, rows: Rows) -> None: ...

    def conclude(self) -> None: ...


def play(prepare: Callable[[], Playlist], request: PlayRequest, signals: Signals) -> int:
    """Does the work of the play and match commands, and returns the exit code."""
    with Session(signals) as session:
        session.run(Player(session, prepare, request))
    return session.exit_code


class Player:
    """The session's work for `play` and `match`."""

    def __init__(self, session: Session, prepare: Callable[[], Playlist], request: PlayRequest) -> None:
        self._session, self._prepare, self._request = session, prepare, request
        self._playlist: Playlist | None = None
        self._steps = self._episodes = 0
        self._requests: list[Asking] = []
        self._guard: PlayGuard | None = None
        self._played: list[
            list[float]
        ] = []  # Each episode has its time, its return, and 1, 0 or -1 for unknown.

    def drive(self) -> None:
        session = self._session
        self._playlist = playlist = self._prepare()
        is_real_time = playlist.run.run_conf.is_real_time  # This is as trained, whatever --rate makes of it.
        spec = self._spec(playlist)
        session.borrow_folders(playlist.root_dirs, is_real_time)
        unroller = session.open_plant(spec)
        manner = f"{'sampling' if self._request.sample else 'greedy'}, {pace(unroller.options)}"
        weights = playlist.begin(unroller, manner)
        self._guard = guard = PlayGuard(playlist.run, weights, unroller)
        session.control.listen()
        self._feed = session.hear_requests(
            "The player",
            partial(self._progress, playlist, unroller, guard),
            self._requests.append,
            self._played,
        )
        if not session.control.is_stopping:
            unroller.update_parameter(weights)
        self._follow(playlist, unroller, session.control, guard)

    def _progress(self, playlist: Playlist, unroller: UnrollerGroup, guard: PlayGuard) -> str:
        cells = {"steps": f"{self._steps:,}", "episodes": f"{self._episodes:,} of {playlist.num_episodes:,}"}
        if unroller.options.step_interval:
            cells["missed ticks"] = f"{sum(status.missed_ticks for status in unroller.statuses):,}"
        return " | ".join(f"{label} {value}" for label, value in (cells | guard.counts()).items())

    def _spec(self, playlist: Playlist) -> UnrollSpec:
        request, run_conf = self._request, playlist.run.run_conf
        check_environment(run_conf.environment)
        trained, changes = run_conf.trainer.unroll, dict[str, Any](num_unrollers=1)
        if nodes := trained.nodes:
            if request.window:
                raise ConfError("The env runs on a Ray node, so there can be no window. Use --record_file.")
            changes.update(
                unroll_nodes=nodes if isinstance(nodes, str) else nodes[0], unroll_on_lost_node="fail"
            )
        elif not {*(trained.cores or ())} & {*usable_cores()}:  # It was trained on another machine.
            changes.update(unroll_cores=None)
        run_conf.trainer = dataclasses.replace(run_conf.trainer, **changes)
        spec = playlist.adapt_spec(run_conf.spec())
        spec = spec.with_options(max_env_steps=None, max_episodes=playlist.num_episodes, max_restarts=0)
        spec = spec.with_options(num_envs=1, env_processes=False, queue_size=None, on_full_queue=None)
        spec = spec.with_options(greedy=not request.sample, greedy_episodes=False)
        if request.rate is not None:
            if spec.options.has_own_clock:
                raise ConfError("This env has its own clock, which sets the rate. Leave --rate out.")
            spec = spec.with_options(step_interval=1 / request.rate if request.rate else 0.0)
            is_faster = spec.options.step_interval < trained.step_interval
            if is_faster and spec.options.max_action_change is not None:
                _logger.warning(
                    "TrainerConfig.unroll_max_action_change is a limit for each step, so above the trained "
                    "%s Hz the action may change faster than it could in training.",
                    f"{1 / trained.step_interval:,.6g}",
                )
        if not (request.window or request.record_file or request.record_dir):
            return spec
        return EpisodeRecording(
            run_conf.trainer,
            folder=request.record_dir,
            file=request.record_file,
            window_owner=os.getpid() if request.window else None,
            most_episodes=playlist.num_episodes,
            at_plant_speed=request.window and request.rate is None,
            is_required=True,
        ).adapt_spec(spec)

    def _follow(
        self, playlist: Playlist, unroller: UnrollerGroup, control: Control, guard: PlayGuard
    ) -> None:
        while not unroller.finished:
            if control.signals.suspend_wanted:
                with control.suspending():
                    pass  # There is nothing to store.
            control.announce()
            rows = unroller.gather_unroll_results(timeout=_GATHER_SECONDS).rows
            guard.add(rows)
            self._feed.show(rows)
            while self._requests:
                guard.serve(self._requests.pop(0))
            rows = rows[rows["source"] == 0]  # Among a VectorEnv's envs, the short episodes would end first.
            self._steps += int((rows["step_type"] != StepType.FIRST).sum())
            self._episodes += len(ends := rows[rows["step_type"] == StepType.LAST])
            self._played += np.c_[
                ends["time"], ends["episode_return"], np.nan_to_num(successes(ends), nan=-1)
            ].tolist()
            del self._played[:-_SHOWN_EPISODES]
            playlist.note(rows)

    def finish(self) -> None:
        """A player has nothing to save."""

    def report(self) -> None:
        unroller, ending = self._session.unroller, self._session.ending
        if self._playlist:
            self._playlist.conclude()
        if self._guard:
            self._guard.conclude()
        if unroller and ending.control and (stats := unroller.stats()).missed_ticks:
            _logger.info("Missed ticks: %s in %s steps.", f"{stats.missed_ticks:,}", f"{stats.env_steps:,}")
        ending.log_failures("The player")
        if (
            unroller
            and not ending.failures
            and is_worth_telling(ending.outcomes(), unroller.options.is_real_time)
        ):
            _logger.info("%s", describe(ending.outcomes()))
        if ending.interruption:
            _logger.info("Stopped by %s.", ending.interruption)
        elif unroller and not ending.failures:
            where = " on the env's Ray node" if unroller.options.ray_address else ""
            for path in filter(None, [self._request.record_file, self._request.record_dir]):
                _logger.info("Recorded to %s%s.", path, where)


class AgentTotals:
    """Sums what each agent earns in the env's episode, over all the episodes of its own within that."""

    def __init__(self) -> None:
        self.totals = np.zeros(0)

    def add(self, row: Rows) -> None:
        step_type, own_return = (agent_column(row, field)[0] for field in ("step_type", "episode_return"))
        if row["step_type"][0] == StepType.FIRST or not len(self.totals):
            self.totals = np.zeros(len(step_type))
        self.totals += np.where(step_type == StepType.LAST, own_return, 0)


class Returns:
    """The `Playlist` of the play command."""

    def __init__(self, run: TrainedRun, num_episodes: int) -> None:
        self.run, self.root_dirs, self.num_episodes = run, [run.root_dir], num_episodes
        self._returns: list[float] = []
        self._unfinished: tuple[float, int] | None = None  # It holds the return and the length so far.
        self._policies: Mapping[str, PolicyAgents] = {}
        self._agents = AgentTotals()
        self._policy_returns: list[list[float]] = []  # [episodes, policies]
        self._is_helped, self._helped_episodes = False, 0

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        return spec

    def begin(self, unroller: UnrollerGroup, manner: str) -> Any:
        interval = unroller.options.step_interval
        agent = self.run.agent(unroller.layout.observation_space, unroller.action_space, interval)
        self._policies = unroller.policies if len(unroller.policies) > 1 else {}
        step = f"{self.run.env_steps:,}"
        logging.getLogger("alf_async").info("Playing %s as of step %s: %s.", self.run.root_dir, step, manner)
        return agent

    def note(self, rows: Rows) -> None:
        steps = rows[["step_type", "episode_return", "episode_length", "intervened"]].tolist()
        for index, (step_type, total, length, is_takeover) in enumerate(steps):
            self._is_helped = step_type != StepType.FIRST and (self._is_helped or is_takeover)
            if step_type == StepType.FIRST:
                self._tell_of_cut()
            if self._policies:
                self._agents.add(rows[index : index + 1])
            self._unfinished = (total, length) if step_type == StepType.MID else None
            if step_type == StepType.LAST:
                own = [
                    float(self._agents.totals[list(each.indices)].mean()) for each in self._policies.values()
                ]
                self._returns.append(total)
                self._policy_returns.append(own)
                self._helped_episodes += self._is_helped
                more = self._named(own) + "; a person took over" * self._is_helped
                say(f"Episode {len(self._returns)}: return {total:.6g} in {length:,} steps{more}")

    def conclude(self) -> None:
        self._tell_of_cut()
        if count := len(self._returns):
            spread = f" (standard deviation {statistics.stdev(self._returns):.4g})" if count > 1 else ""
            episodes = f"{count:,} episode{'s' * (count > 1)}"
            own = self._named(np.mean(self._policy_returns, axis=0).tolist())
            helped = f"; a person took over in {self._helped_episodes:,}" if self._helped_episodes else ""
            say(f"Mean return {statistics.fmean(self._returns):.6g} over {episodes}{spread}{own}{helped}")

    def _named(self, returns: list[float]) -> str:
        return "".join(f"; {name} {each:.6g}" for name, each in zip(self._policies, returns, strict=True))

    def _tell_of_cut(self) -> None:
        if self._unfinished:
            total, length = self._unfinished
            say(f"Cut short, and not counted: return {total:.6g} in {length:,} steps")
