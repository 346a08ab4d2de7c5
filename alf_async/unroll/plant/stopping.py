"""The order of the calls that stop a plant, and the record of how they went."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves
from alf_async.core.spaces import space_nest
from alf_async.unroll.plant.actions import batch_reader, nest_reader
from alf_async.unroll.plant.calm import Calm, CalmKeeper
from alf_async.unroll.plant.drivers import Driver
from alf_async.unroll.plant.holding import (
    HoldMethod,
    has_hold_method,
    hold_methods,
    keep_first_commands,
    pose_readers,
)
from alf_async.unroll.plant.hooks import Hook, all_layers, find_stop_hooks, stops_every_env
from alf_async.unroll.plant.joint_env import JointEnv
from alf_async.unroll.plant.outcome import Outcome, StopRecord
from alf_async.unroll.plant.route import Route
from alf_async.unroll.plant.safe_action import AT_ONCE, WITH_PATIENCE, SafeActionSender, SafeCommand

StopCall = Callable[[], bool]  # returns False if the stop may not have arrived whole


class ConnectedEnv:
    """One object that an env factory has returned, with the way to its motors and the means to stop them."""

    def __init__(self, env: Any, may_be_moving: bool) -> None:
        self.env, self.may_be_moving = env, may_be_moving  # it may have moved since it was last stopped
        self.driver: Driver | None = None
        self.undo = contextlib.ExitStack()  # gives the env back its own methods
        self._sender: SafeActionSender | None = None
        self._safe_action: Nest | None = None
        self._has_been_reset = self._is_resetting = False
        self.keeper: CalmKeeper | None = None  # only where the calm command changes, or a limit needs it
        self.has_hold, self._hold_methods = False, list[HoldMethod]()
        self._find_hooks()

    def _find_hooks(self) -> None:
        self.layers, self._hooks = list(all_layers(self.env)), find_stop_hooks(self.env)
        self.has_safe_stop = stops_every_env(self.env, self._hooks)

    @property
    def has_a_way(self) -> bool:
        return self.has_safe_stop or self._safe_action is not None or self._knows_the_pose

    @property
    def _knows_the_pose(self) -> bool:
        """Whether the pose is known. It is not during a reset, which may have moved the plant anywhere."""
        return self.has_hold and self._has_been_reset and not self._is_resetting

    def connect(
        self, driver: Driver, safe_action: Nest | None, hold_action: Nest | None, may_be_early: bool = True
    ) -> list[str]:
        """Prepares the way of commands and stops to the env, and returns notes on it for the user."""
        self.driver, self._safe_action, self._hold_action = driver, safe_action, hold_action
        if hold_action is None and (self.has_hold or (not self.keeper and has_hold_method(self.env))):
            self._hold_methods = hold_methods(self.env, self.undo)
        self.has_hold = hold_action is not None or bool(self._hold_methods)
        if self.has_hold or (safe_action is not None and any(map(np.any, leaves(safe_action)))):
            keep_first_commands(self.layers, self.has_hold)
        notes = driver.route.connect(self.undo, may_be_early)
        if safe_action is not None or self.has_hold:
            self._sender = SafeActionSender(driver.route, self.undo, may_reset=safe_action is not None)
        return notes

    def keep_calm(self, layout: Layout, rows: Rows, calm: Calm, envs: slice) -> None:
        """Makes `keeper` keep the calm commands of these `envs` of the unroller, whose `rows` are given."""
        leaves, methods = calm.leaves(envs), [partial(self._ask_method, index) for index in range(len(rows))]
        readers = pose_readers(self._hold_action, methods, layout, rows, leaves) if self.has_hold else []
        joint = next((layer for layer in self.layers if isinstance(layer, JointEnv)), None)
        self.keeper = CalmKeeper(layout, rows, leaves, readers, joint.was_commanded if joint else None)
        assert self.driver
        commands, parts = calm.commands(envs), space_nest(self.driver.action_space)
        is_batch = isinstance(self.env, VectorEnv)
        self._read_calm = batch_reader(parts, commands) if is_batch else nest_reader(parts, commands, 0)

    def _ask_method(self, index: int, read_observation: Callable[[], Nest], shift: int) -> Nest:
        """Calls an env's `hold_action`, looked up each time since the env may have been made anew."""
        return self._hold_methods[index](read_observation, shift)

    def follow_changes(self) -> None:
        """Connects again if the layers have changed.

        A wrapper may make its env anew in order to reconnect, or may make it only at the first reset.
        """
        if self.driver and list(map(id, all_layers(self.env))) != list(map(id, self.layers)):
            self._find_hooks()
            self.undo.close()
            was_early, self.driver.route = self.driver.route.act_now is not None, Route(self.env)
            self.connect(self.driver, self._safe_action, self._hold_action, was_early)

    @contextlib.contextmanager
    def resetting(self, record: StopRecord) -> Iterator[None]:
        self.may_be_moving, self._is_resetting, record.outcome = True, True, Outcome.NOT_STOPPED
        try:
            yield
            # A VectorEnv resets too often to be searched each time.
            if not (self._has_been_reset and isinstance(self.env, VectorEnv)):
                self.follow_changes()
            self._has_been_reset, self._is_resetting = True, False
        finally:  # a stop from another thread may have come in between
            self.may_be_moving, record.outcome = True, Outcome.NOT_STOPPED

    @property
    def is_suspect(self) -> bool:
        """Whether the env's last call has failed or not returned, so that its next may hang."""
        return self._is_resetting or bool(self.driver and self.driver.is_in_call)

    def hook_calls(self) -> list[StopCall]:
        return [partial(self._call, partial(_call_hook, hook)) for hook in self._hooks]

    def safe_action_calls(self) -> list[Callable[[float], bool]]:
        if not (self.driver and self._sender and self.may_be_moving):
            return []
        if self._safe_action is not None:
            command = SafeCommand(self.driver.for_all(self._safe_action))
        elif self.keeper and self._knows_the_pose and not self.keeper.has_only_positions:
            command = SafeCommand(self._read_calm())
        else:  # the last command stays in force, and a step to repeat it might need a reset
            return []
        ended = self.driver.ended() if self._has_been_reset else None
        if self._is_resetting:  # another reset would fail too, or go on waiting for a person
            ended = np.zeros(self.driver.size, bool)
        calls = self._sender.calls(lambda _: command, ended)
        return [partial(self._call, call) for call in calls]

    def _call(self, call: Callable[..., bool], *arguments: Any) -> bool:
        try:
            return call(*arguments)
        except BaseException:
            if self.driver:
                self.driver.is_in_call = True
            raise


def stop_calls(envs: list[ConnectedEnv], record: StopRecord) -> list[Callable[[], object]]:
    """Returns the calls that stop the envs.

    One that fails holds up no other, and the last writes `record`.
    """
    for each in envs:
        with contextlib.suppress(Exception):  # an env that is half built is stopped as it was known
            each.follow_changes()
    calls: list[StopCall] = []
    for is_suspect in (False, True):
        group = [each for each in envs if each.is_suspect == is_suspect]
        hooks = [call for each in group for call in each.hook_calls()]
        sends = [call for each in group for call in each.safe_action_calls()]
        actions = [partial(send, patience) for patience in (AT_ONCE, WITH_PATIENCE) for send in sends]
        # The hooks come before the action, which may hang in a dead device, and again after it, since it may
        # switch the motors back on.
        calls += [*hooks, *actions, *hooks] if actions else hooks
    results: list[bool] = []

    def conclude() -> None:
        if len(results) < len(calls):
            record.outcome = Outcome.STOP_FAILED
            return
        if all(each.has_a_way for each in envs):
            has_stopped = calls or any(each.may_be_moving for each in envs)
            if has_stopped and record.outcome != Outcome.STOP_IN_DOUBT:
                record.outcome = Outcome.STOPPED if all(results) else Outcome.STOP_IN_DOUBT
        elif record.outcome != Outcome.UNMOVED:
            record.outcome = Outcome.NO_WAY_TO_STOP
        for each in envs:
            each.may_be_moving = False
            if each.driver:
                each.driver.forget()

    return [*(partial(lambda call: results.append(call()), call) for call in calls), conclude]


def _call_hook(hook: Hook) -> bool:
    hook()
    return True
