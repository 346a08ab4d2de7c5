"""Puts a Recorder around the env that a factory opens. The env's hooks stay within reach through `.env`."""

import contextlib
import copy
import fcntl
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.nest import map_nest
from alf_async.runs.folder import take_folder
from alf_async.training.recording.episodes import highest_number
from alf_async.training.recording.messages import RecordingSettings
from alf_async.training.recording.recorder import Recorder
from alf_async.unroll.plant.hooks import stop_and_close
from alf_async.unroll.plant.joint_env import as_one_env

_logger = logging.getLogger("alf_async")


def open_recorded(settings: RecordingSettings, env_factory: Callable[[], Any]) -> Any:
    """Opens an env with a recorder around it. Of envs that share a folder, only the first is recorded."""
    with contextlib.ExitStack() as undo:
        try:
            recorder = _start_recorder(settings, undo)
        except AlfError as error:
            if settings.is_required:
                raise
            _logger.warning("Going on without recording. %s", error)
            recorder = None
        env = as_one_env(env_factory())
        if recorder is None:
            return env
        try:
            kind = RecordedVectorEnv if isinstance(env, VectorEnv) else RecordedEnv
            wrapped = kind(env, recorder)
        except AttributeError:  # This is no env, as the unroller will say.
            return env
        except BaseException:
            stop_and_close(env)
            raise
        wrapped.closing = undo.pop_all()
        return wrapped


def _start_recorder(settings: RecordingSettings, undo: contextlib.ExitStack) -> Recorder | None:
    before = settings.episodes_before
    if folder := settings.folder:
        if not _claim(folder, undo):
            if settings.is_required:
                raise ConfError(f"Another process is recording into {folder}. Choose another folder.")
            return None
        before = max(before, highest_number(folder))
    recorder = Recorder(settings, before + 1)
    undo.callback(recorder.close)
    return recorder


def _claim(folder: Path, undo: contextlib.ExitStack) -> bool:
    """Locks the folder for this recorder, and returns False if another process has it."""
    if (lock := take_folder(folder, "for recording", patience=0)) is None:
        return False
    undo.callback(os.close, lock)
    undo.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # This frees it in the env's forked processes too.
    undo.callback(_remove_if_empty, folder)
    return True


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class _ClosesRecorder:
    """The part of both wrappers that ends the recording when the env closes."""

    env: Any
    closing: contextlib.ExitStack
    _recorder: Recorder

    def close(self, **options: Any) -> None:
        """Closes the env before it waits for the recording, since the plant comes first."""
        try:
            if hasattr(self.env, "close"):
                self.env.close(**options)
        finally:
            if not self._recorder.settings.is_required:
                self.closing.close()

    def finish_recording(self) -> None:
        """Waits for the recording's files, and raises if a required recording has failed.

        The plant calls this after `close`, since a required video may outlast that call's time limit.
        """
        self.closing.close()
        self._recorder.raise_any_failure()


class RecordedEnv(_ClosesRecorder):
    """Records a single env. It is no gymnasium.Wrapper, which takes only subclasses of gymnasium.Env."""

    def __init__(self, env: Any, recorder: Recorder) -> None:
        self.env, self._recorder = env, recorder
        self.observation_space, self.action_space = env.observation_space, env.action_space
        recorder.attach(env, self.observation_space, self.action_space)

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        if isinstance(result, tuple | list) and len(result) == 2:  # The unroller refuses any other result.
            self._recorder.begin(result[0])
        return result

    def step(self, action: Any) -> Any:
        sent = copy.deepcopy(action) if self._recorder.is_recording else None  # An env may change its action.
        result = self.env.step(action)
        self._recorder.step(sent, result)
        return result


class RecordedVectorEnv(_ClosesRecorder, VectorWrapper):
    """Records the first env of a VectorEnv, in any autoreset mode."""

    def __init__(self, env: VectorEnv[Any, Any, Any], recorder: Recorder) -> None:
        VectorWrapper.__init__(self, env)
        self._recorder, self._has_ended = recorder, False
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        recorder.attach(env, env.single_observation_space, env.single_action_space)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        resets_first = options is None or options.get("reset_mask", [True])[0]
        observation, info = self.env.reset(seed=seed, options=options)
        if resets_first:
            self._has_ended = False
            self._recorder.begin(_first(observation))
        return observation, info

    def step(self, actions: Any) -> Any:
        action = copy.deepcopy(_first(actions))
        result = observation, reward, terminated, truncated, info = self.env.step(actions)
        if self._has_ended and self._mode == AutoresetMode.NEXT_STEP:
            self._has_ended = False
            self._recorder.begin(_first(observation))
            return result
        self._has_ended = bool(terminated[0] or truncated[0])
        is_reset = self._has_ended and self._mode == AutoresetMode.SAME_STEP
        seen = info["final_obs"][0] if is_reset else _first(observation)
        self._recorder.step(
            action, (seen, reward[0], terminated[0], truncated[0], {}), can_render=not is_reset
        )
        if is_reset:
            self._recorder.begin(_first(observation))
        return result


def _first(batch: Any) -> Any:
    return map_nest(lambda leaf: leaf[0], batch)
