"""The env's side of recording. In a tick it renders and copies, and does nothing else."""

import contextlib
import logging
import math
import pickle
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from alf_async.core.errors import ConfError, StorageError
from alf_async.core.nest import Nest, leaves_with_paths, path_name, pick
from alf_async.core.spaces import Space, space_specs
from alf_async.training.recording.camera import NO_PICTURE, Camera
from alf_async.training.recording.episodes import Ending, step_dtype
from alf_async.training.recording.messages import RING_BYTES, MessageKind, RecordingSettings, Sender
from alf_async.training.recording.writer import READY, write
from alf_async.unroll.plant.actions import executed_action
from alf_async.unroll.process.child import Child, wait_for_handshakes
from alf_async.unroll.realtime.pacer import POLL_SECONDS
from alf_async.unroll.realtime.watchdog import Activity

_START = Activity(b"starting", 100)
_CHECK_SECONDS = 1.0  # The writer's health is checked this often.
# The edges between frames are shifted by this share of a frame's period, away from the usual rates' ticks.
_FRAME_PHASE = 0.4

_logger = logging.getLogger("alf_async")


class Recorder:
    """Follows one env. `begin` and `step` never raise: a failure is a warning, and ends the recording."""

    def __init__(self, settings: RecordingSettings, first_number: int) -> None:
        """Returns once the writer is ready, so that what it refuses is known before anything moves."""
        self.settings, self._number = settings, first_number - 1
        self._whole_episodes, self.is_recording = 0, False
        self._problem: str | None = None
        self._is_stalled = self._has_warned_of_drops = False
        self._frame_bytes, self._next_check = 0, 0.0
        self._fastest_render = math.inf
        self._has_warned_of_renders = False
        self._sender = Sender()
        self._writer = Child("the recording's writer", write, _START, capture_output=False)
        self._writer.channel.send((settings, self._sender.ring))
        if wait_for_handshakes([self._writer]) != [READY]:
            self._writer.wait_for_end()
            raise self._writer.error or StorageError("The recording's writer did not start.")

    def attach(self, env: Any, observation_space: Space, action_space: Space) -> None:
        self._camera = Camera(env, observation_space)
        self._step_seconds = self._camera.step_seconds
        self._row = np.zeros(1, step_dtype(action_space))
        self._action_columns = [
            (path, self._row[path_name("action", path)])
            for path, _ in leaves_with_paths(space_specs(action_space, "action"))
        ]
        if not self._camera.has_picture:
            if self._needs_picture:
                raise ConfError(NO_PICTURE)
            _logger.warning("%s Its episodes are recorded without video.", NO_PICTURE)

    @property
    def _needs_picture(self) -> bool:
        return self.settings.file is not None or self.settings.window_owner is not None

    def begin(self, observation: Nest) -> None:
        self._attempt(self._begin, observation)

    def step(self, action: Nest, result: Any, can_render: bool = True) -> None:
        """Records a step. `result` is what `env.step` returned.

        `can_render` is False if the env has already reset itself, and so shows the next episode.
        """
        if self.is_recording:
            self._attempt(self._step, action, result, can_render)

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._problem is None:
            try:
                work(*arguments)
            except Exception as error:
                self._give_up(repr(error))

    def _give_up(self, problem: str) -> None:
        if self._problem is None:
            self._problem, self.is_recording = problem, False
            _logger.warning("Recording has stopped, and control goes on. %s", problem)

    def _begin(self, observation: Nest) -> None:
        settings = self.settings
        self._end("cut")
        self._number += 1
        is_due = self._number == 1 or self._number % settings.interval == 0
        if not is_due or self._whole_episodes == settings.most_episodes:
            return
        self.is_recording, self._steps, self._dropped_frames, self._period = True, 0, 0, 0
        self._sender.send(MessageKind.BEGIN, data=pickle.dumps((self._number, self._row.dtype)))
        self._send_frame(0.0, observation)
        self._began = time.monotonic()  # The time starts after the first frame, which can take long.
        self._check_writer()

    def _step(self, action: Nest, result: Any, can_render: bool) -> None:
        observation, reward, terminated, truncated, info = result
        settings, now = self.settings, time.monotonic()
        self._steps += 1
        seconds = now - self._began if settings.is_real_time else self._steps * self._step_seconds
        if (executed := executed_action(info)) is not None:
            action = executed
        self._row["time"], self._row["reward"] = seconds, np.ravel(reward)
        for path, column in self._action_columns:
            column.flat[:] = np.ravel(pick(action, path))
        self._sender.send(MessageKind.STEP, seconds, self._row.tobytes())

        if settings.at_plant_speed and not settings.is_real_time:
            time.sleep(max(self._began + seconds - now, 0))
        period = math.floor(seconds * settings.frame_rate + _FRAME_PHASE)
        if can_render and (period > self._period or terminated or truncated):
            self._period = period
            self._send_frame(seconds, observation)
        if terminated or truncated:
            self._whole_episodes += 1
            self._end("terminated" if terminated else "truncated")
        if now > self._next_check:
            self._check_writer()

    def _send_frame(self, seconds: float, observation: Nest) -> None:
        if not self._camera.has_picture:
            return
        if not self.settings.is_real_time and not self._is_stalled:
            self._wait_until(lambda: self._sender.has_room_for(self._frame_bytes), self.settings.patience)
        # A frame that would not fit is not rendered either.
        self._is_stalled = not self._sender.has_room_for(self._frame_bytes)
        if not self._is_stalled:
            began = time.monotonic()
            if (frame := self._camera.take(observation)) is None:
                return
            if seconds:  # An episode's first frame is off the clock.
                self._fastest_render = min(self._fastest_render, time.monotonic() - began)
            self._frame_bytes = frame.nbytes
            if self._sender.send_frame(seconds, frame):
                return
        self._dropped_frames += 1

    def _end(self, ending: Ending) -> None:
        if self.is_recording:
            self.is_recording = False
            self._sender.send(MessageKind.END, data=pickle.dumps((ending, self._dropped_frames)))
            if self._dropped_frames and not self._has_warned_of_drops:
                self._has_warned_of_drops = True
                _logger.warning(
                    "The video of episode %d lacks %d frames, since encoding fell behind. Lower "
                    "TrainerConfig.record_frame_rate, or render smaller pictures.",
                    *(self._number, self._dropped_frames),
                )
            self._warn_of_slow_renders()

    def _warn_of_slow_renders(self) -> None:
        if (
            not self._has_warned_of_renders
            and 0 < self.settings.step_interval < self._fastest_render < math.inf
        ):
            self._has_warned_of_renders = True
            _logger.warning(
                "env.render() takes at least %.3g ms, and the step interval is %.3g ms, so each frame upsets "
                "the clock. Render faster, or lower TrainerConfig.record_frame_rate.",
                *(self._fastest_render * 1e3, self.settings.step_interval * 1e3),
            )

    def _check_writer(self) -> None:
        self._next_check = time.monotonic() + _CHECK_SECONDS
        self._writer.poll()
        # A writer that a signal ended has not failed, since a service manager signals every process.
        if self._writer.error and not self._writer.signalled:
            self._give_up(str(self._writer.error))
        elif len(self._sender.held_back) > RING_BYTES:
            self._give_up("The recording's writer takes nothing in.")

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not (condition() or self._writer.ended) and time.monotonic() < give_up_at:
            time.sleep(POLL_SECONDS / 5)
            self._check_writer()

    def close(self) -> None:
        """Waits for the files. A slow writer is told to leave out frames, unless the video is required."""
        self._end("cut")
        self._sender.send(MessageKind.QUIT)
        progress = None
        while self.settings.is_required and progress != (progress := self._progress()):
            self._wait_for_the_end()
        for hurry in (False, True):
            self._writer.ask_to_stop(hurry)
            self._wait_for_the_end()
        if not self._writer.ended:
            self._give_up("The recording's writer did not finish in time.")

    def _wait_for_the_end(self) -> None:
        self._wait_until(lambda: self._sender.flush() and self._writer.ended, self.settings.stop_patience / 2)

    def _progress(self) -> object:
        """Returns a value that keeps changing for as long as the writer makes progress."""
        with contextlib.suppress(psutil.Error):
            if not self._writer.ended:
                return len(self._sender.held_back), psutil.Process(self._writer.pid).cpu_times()[:2]
        return None

    def raise_any_failure(self) -> None:
        if self.settings.is_required and self._problem:
            raise StorageError(f"The recording is incomplete. {self._problem}")
        if self._needs_picture and not self._camera.has_picture:
            raise StorageError(NO_PICTURE)
