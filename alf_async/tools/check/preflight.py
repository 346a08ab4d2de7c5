"""Trains on a conf for some seconds, in a folder that is then deleted, and measures the ticks."""

import contextlib
import dataclasses
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from numpy.lib.recfunctions import repack_fields

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import STEPS, agent_names, own_spaces
from alf_async.core.layout import Rows
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.core.steps import StepType
from alf_async.runs.requests import command_for
from alf_async.tools.check.measurement import COLUMNS, Measurement, report
from alf_async.training.algorithm_defaults import is_on_policy, with_defaults
from alf_async.training.ending import DONE, FAILED, Ending
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.launch import Launch
from alf_async.training.observer import Observer
from alf_async.training.session import Session
from alf_async.training.terminal.console import say
from alf_async.training.terminal.process import own_stream
from alf_async.training.terminal.signals import Signals
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.plant.drivers import SingleEnvDriver, VectorEnvDriver
from alf_async.unroll.plant.holding import has_hold_method, require_fitting_places
from alf_async.unroll.plant.hooks import find_stop_hooks, stop_and_close, stops_every_env
from alf_async.unroll.plant.joint_env import as_one_env
from alf_async.unroll.process.output import outlets
from alf_async.unroll.realtime.watchdog import FOR_EVER
from alf_async.unroll.spec import UnrollSpec

_EPISODE_STEPS = 1000
_OBSERVATIONS = 16  # They are drawn beforehand, so that a step costs next to nothing.
_COUNTDOWN_SECONDS = 5
_FIRST_UPDATE_SECONDS = 30  # The env is driven no longer than this while the learner has yet to train.
_POLL_SECONDS = 0.05
_FEWEST_STEPS = 4  # A rollout of one step has no spread to learn from.
_REPLAY_ROWS = 2000  # This is for each env. The trainer wants room on disk for all that replay holds.
_BUDGET_GB = 10  # Nothing of a check is kept, so it need not have room for hours of steps.

_logger = logging.getLogger("alf_async")


class StandIn(gym.Env[Any, Any]):
    """Gives random observations and rewards at once, whatever the action."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        has_safe_stop: bool = False,
        has_hold: bool = False,
    ) -> None:
        # With these the check can tell how the real env would be stopped.
        self.safe_stop = (lambda: None) if has_safe_stop else None
        self.observation_space, self.action_space = observation_space, action_space
        if has_hold:  # The observations are made up, so the real hold_action could give anything.
            pose = rest_action(None, next(iter(own_spaces(observation_space, action_space).values()))[1])
            self.hold_action = lambda observation: pose
        self._observations = [observation_space.sample() for _ in range(_OBSERVATIONS)]
        for observation in self._observations if agent_names(observation_space) else []:
            for name, values in observation[STEPS].items():  # Every agent is present, and learned from.
                values[:] = {"step_type": StepType.MID, "discount": 1}.get(name, 0)
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observations[0], {}

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        observation = self._observations[self._steps % _OBSERVATIONS]
        return observation, self.np_random.random(), False, self._steps >= _EPISODE_STEPS, {}


def on_stand_in(spec: UnrollSpec) -> UnrollSpec:
    spec = spec.with_env_opener(open_stand_in, spec.options.hold_action)
    return spec.with_options(has_own_clock=False, hold_action=None, info_limits=None, max_violations=None)


def open_stand_in(hold_action: Nest, env_factory: Callable[[], Any]) -> Any:
    """Opens the env for its spaces, and stops and closes it again without a reset or a step."""
    env = as_one_env(env_factory())
    try:
        driver = VectorEnvDriver(env, 1) if isinstance(env, VectorEnv) else SingleEnvDriver(env)
        has_safe_stop = stops_every_env(env, find_stop_hooks(env))
        require_fitting_places(hold_action, driver.observation_space, driver.action_space)
        has_hold = hold_action is not None or has_hold_method(env)
    finally:
        stop_and_close(env)
    make = partial(StandIn, driver.observation_space, driver.action_space, has_safe_stop, has_hold)
    return SyncVectorEnv([make] * driver.size) if isinstance(env, VectorEnv) else make()


def preflight(conf: str, overrides: Sequence[str], seconds: float, stand_in: bool, signals: Signals) -> int:
    """Does the work of the check command, and returns its exit code."""
    check = _Check(seconds, stand_in)
    with Session(signals) as session:
        run_conf = load_run_conf(conf, overrides)
        options = check.adapt_spec(run_conf.spec()).options
        run_conf.trainer = brief_settings(run_conf.trainer, options, seconds)
        _announce(run_conf, seconds, stand_in)
        for outlet in outlets:
            outlet.setLevel(logging.WARNING)  # The other messages speak of a run that is kept.
        session.run(Launch(session, run_conf, session.take_temporary_folder("alf_async-check-"), [check]))
    if signals.received:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            print(f"Stopped by {signals.received.name}, so there is no verdict.", file=own_stream("stderr"))
        return session.exit_code or 128 + signals.received
    return session.exit_code or _give_verdict(check)


def _give_verdict(check: "_Check") -> int:
    if (control := check.run.control).has_paused or control.interrupted_by:
        how = "stopped" if control.interrupted_by else "paused"
        _logger.error("There is no verdict, since the check was %s. Run it again.", how)
        return FAILED
    if (measurement := check.measurement()) is None:
        _logger.error(
            "There is no verdict, since too few steps were taken while the learner trained. Raise "
            "--seconds, or lower TrainerConfig.initial_collect_steps and .unroll_length for the check."
        )
        return FAILED
    say(report(measurement))
    return DONE if measurement.holds else FAILED


def brief_settings(given: TrainerConfig, options: UnrollOptions, seconds: float) -> TrainerConfig:
    """Changes the conf's settings so that learning starts soon and only the time ends the run."""
    config = with_defaults(given, given.algorithm_ctor)
    interval, unroll_length = options.step_interval, config.unroll_length or 0
    soon = max(int(min(seconds, FOR_EVER) / 10 / interval) if interval else 0, _FEWEST_STEPS)
    changes: dict[str, Any] = {"num_env_steps": 0, "num_iterations": 0}
    changes |= {"evaluate": False, "eval_on_same_env": False, "observers": ()}
    if given.unroll.base_policy is not None:  # The base drives, so the policy's start does not matter.
        changes["pretrain_updates"] = 0
    if given.save_experience:
        changes["experience_budget_gb"] = given.experience_budget_gb or _BUDGET_GB
    if options.is_real_time:
        changes["unroll_length"] = min(unroll_length, soon)
    if not is_on_policy(config):
        rows = max(_REPLAY_ROWS, 4 * unroll_length)
        changes["replay_buffer_length"] = min(config.replay_buffer_length or rows, rows)
        changes["initial_collect_steps"] = min(config.initial_collect_steps or 0, _FEWEST_STEPS)
    elif options.is_real_time:  # In a free run, the size of a rollout is part of what is measured.
        envs = options.num_unrollers * options.num_envs
        changes["initial_collect_steps"] = min(config.initial_collect_steps or 0, soon * envs)
    return dataclasses.replace(given, **changes)


def _announce(run_conf: RunConf, seconds: float, stand_in: bool) -> None:
    name, interval = run_conf.conf.name, run_conf.trainer.unroll.step_interval
    if stand_in:
        _logger.info(
            "Checking %s on a stand-in for %g s. The env is opened, but not reset or stepped.", name, seconds
        )
        return
    config = run_conf.trainer
    start = (
        "a policy that has a head start and learns on"
        if config.init_from or config.pretrain_updates
        else "an untrained policy"
    )
    driver = f"{start}, whose actions may be anywhere in the action space unless there is a hold_action"
    if run_conf.options().hold_action is not None:
        driver = f"{start}, which moves it from where it stands by small steps"
    _logger.warning(
        "This check will MOVE the env of %s: it resets it, and steps it %s for about %g s with %s. "
        "--stand_in moves nothing.",
        name,
        f"at {1 / interval:,.6g} Hz" if run_conf.options().is_paced else "as fast as it goes",
        seconds,
        driver if config.unroll.base_policy is None else "its base_policy alone",
    )
    if any(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        _logger.info("It starts in %d s. Press Ctrl-C to call it off.", _COUNTDOWN_SECONDS)
        time.sleep(_COUNTDOWN_SECONDS)


class _Check(Observer):
    """Measures from the end of the first update, and stops the run `seconds` later."""

    def __init__(self, seconds: float, stand_in: bool) -> None:
        self._seconds, self._stand_in = seconds, stand_in
        self._steps: list[Rows] = []
        self._ended = threading.Event()
        self._window: tuple[float, float] | None = None  # It is in Unix time, as the rows are.
        self._updates = 0

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        spec = spec.with_options(residual_scale=0)  # A correction is computed and learned, but never sent.
        return on_stand_in(spec) if self._stand_in else spec

    def on_start(self) -> None:
        unroller = self.run.unroller
        if unroller.has_a_stop or not unroller.options.is_real_time:  # Otherwise it was a warning.
            say(unroller.stop_plan)
        if not self._stand_in:
            say(f"To stop it from another terminal: {command_for(self.run.folder.path, 'stop')}")
        if updates := self.run.config.pretrain_updates:
            say(
                f"Pretraining for {updates:,} updates, before the first step. To check without that, add "
                "--conf_param TrainerConfig.pretrain_updates=0."
            )
        # A thread keeps the time, so that a long update cannot keep the env moving.
        threading.Thread(target=self._keep_time, daemon=True).start()

    def on_rows(self, rows: Rows) -> None:
        self._steps.append(repack_fields(rows[list(COLUMNS)])[rows["step_type"] != StepType.FIRST])
        if self.run.config.unroll.nodes:  # The nodes' clocks cannot be compared with ours.
            self._steps[-1]["time"] = time.time()

    def on_end(self, ending: Ending) -> None:
        self._ended.set()

    def _keep_time(self) -> None:
        counters, give_up_at = self.run.counters, math.inf
        while not (counters.updates and self._steps) and time.monotonic() < give_up_at:
            if self._ended.wait(_POLL_SECONDS):
                return
            if self._steps:  # The time counts from the first step, since the first reset may be long.
                give_up_at = min(give_up_at, time.monotonic() + _FIRST_UPDATE_SECONDS)
        if updates_before := counters.updates:
            began = time.time()
            if self._ended.wait(min(self._seconds, FOR_EVER)):
                return
            self._window, self._updates = (began, time.time()), counters.updates - updates_before
        self.run.control.stop()

    def measurement(self) -> Measurement | None:
        if self._window is None:
            return None
        (began, ended), steps, unroller = self._window, np.concatenate(self._steps), self.run.unroller
        measurement = Measurement(
            config=self.run.config,
            steps=steps[(began <= steps["time"]) & (steps["time"] < ended)],
            seconds=ended - began,
            updates=self._updates,
            dropped_steps=unroller.stats().dropped_steps,
            envs_per_unroller=unroller.num_envs // unroller.options.num_unrollers,
            backend=unroller.backend,
            fallback_reason=unroller.fallback_reason,
            has_own_clock=unroller.options.has_own_clock,
            stand_in=self._stand_in,
            steps_without_action=unroller.stats().steps_without_action,
        )
        return measurement if len(measurement.ticks) > 1 else None  # A period takes two ticks.
