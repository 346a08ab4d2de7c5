"""The process that encodes, writes and shows what is recorded. It imports no torch."""

import contextlib
import errno
import os
import pickle
import signal
import time
from collections.abc import Iterator

from alf_async.core.errors import ConfError, StorageError
from alf_async.core.spaces import Array
from alf_async.runs.files import require_writable
from alf_async.training.recording.episodes import VIDEO_KINDS, Ending, EpisodeFolder, as_rgb
from alf_async.training.recording.messages import Message, MessageKind, RecordingSettings, receive
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.realtime.machine import confine_to, lower_priority
from alf_async.unroll.realtime.pacer import POLL_SECONDS
from alf_async.unroll.realtime.watchdog import HURRY, IDLE

_SMALLEST_SIDE = 400  # A picture whose longer side has fewer pixels than this is enlarged in the window.
_LONGEST_FREEZE_SECONDS = 0.5
READY = "ready"
_NICE = 10
_DRAIN_SECONDS = 0.5  # Once it is asked to stop, the writer waits this long for further messages.


class Window:
    """Shows the frames in a window, from the first one on. Closing it sends a Ctrl-C to process `owner`."""

    def __init__(self, owner: int) -> None:
        os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
        import pygame

        self._pygame, self._owner, self._shown_at = pygame, owner, float("-inf")
        with contextlib.suppress(pygame.error):
            pygame.display.init()
        is_chosen = "SDL_VIDEODRIVER" in os.environ
        if not pygame.display.get_init() or (
            pygame.display.get_driver() in ("offscreen", "dummy") and not is_chosen
        ):
            raise ConfError("There is no display for a window. Leave --window out, and use --record_file.")

    def set_title(self, title: str) -> None:
        self._pygame.display.set_caption(title)

    def show(self, frame: Array, is_stale: bool = False) -> None:
        """Shows a frame.

        Most frames with a newer one waiting are skipped, so that a slow screen catches up.
        """
        if is_stale and time.monotonic() < self._shown_at + _LONGEST_FREEZE_SECONDS:
            return
        pygame, (height, width, _) = self._pygame, frame.shape
        picture = pygame.image.frombuffer(as_rgb(frame).tobytes(), (width, height), "RGB")
        if (screen := pygame.display.get_surface()) is None:
            zoom = -(-_SMALLEST_SIDE // max(width, height))
            screen = pygame.display.set_mode((zoom * width, zoom * height), pygame.RESIZABLE)
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        pygame.display.flip()
        self._shown_at = time.monotonic()

    def handle_events(self) -> None:
        if any(event.type == self._pygame.QUIT for event in self._pygame.event.get()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._owner, signal.SIGINT)

    def close(self) -> None:
        self._pygame.display.quit()


def write(parent: Parent) -> None:
    """Runs the writer's process: it takes messages from the ring until it is told to quit."""
    if (job := parent.receive()) is None:
        return
    settings, ring = job
    # It is imported now, so that the first frames do not queue up behind the import.
    import av  # noqa: F401

    with _explained(settings), contextlib.closing(_Destinations(settings)) as destinations:
        parent.watchdog.begin(IDLE)
        parent.send(READY)
        if settings.is_real_time:
            # A required recording keeps the normal priority, or a busy machine would starve it.
            lower_priority(0 if settings.is_required else _NICE)
            with contextlib.suppress(ConfError):  # There may be no core to spare.
                confine_to(settings.cores)
        heard_at = time.monotonic()
        for message in receive(ring):
            destinations.handle_events()
            if message is None:
                if parent.wants_stop() and time.monotonic() > heard_at + _DRAIN_SECONDS:
                    return
                time.sleep(POLL_SECONDS)  # It polls, since waking it would cost each tick a little.
            elif message.kind == MessageKind.QUIT:
                return
            else:
                destinations.take(message, hurry=parent.heartbeat.stop == HURRY, bytes_waiting=ring.unread())
                heard_at = time.monotonic()


@contextlib.contextmanager
def _explained(settings: RecordingSettings) -> Iterator[None]:
    """Turns a failure to write into a StorageError that names the recording's paths and the cause."""
    try:
        yield
    except (OSError, StorageError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        places = " or ".join(str(path) for path in (settings.folder, settings.file) if path)
        reason = "the disk is full" if cause.errno in (errno.ENOSPC, errno.EDQUOT) else cause.strerror
        raise StorageError(f"Cannot write to {places}: {reason}.") from None


class _Destinations:
    """Passes each message on to the episode's folder, the one video and the window, where they exist."""

    def __init__(self, settings: RecordingSettings) -> None:
        self._settings = settings
        self._window = None if settings.window_owner is None else Window(settings.window_owner)
        self._video = None
        if file := settings.file:
            require_writable(file)
            file.parent.mkdir(parents=True, exist_ok=True)
            self._video = VIDEO_KINDS[file.suffix.lower()](file, settings.frame_rate)
        self._episode: EpisodeFolder | None = None
        self._began_at = self._next_begins_at = 0.0  # seconds into the one video
        self._skipped_frames = 0

    def take(self, message: Message, hurry: bool, bytes_waiting: int) -> None:
        if message.kind == MessageKind.BEGIN:
            number, dtype = pickle.loads(message.data.data)
            self._began_at, self._skipped_frames = self._next_begins_at, 0
            if folder := self._settings.folder:
                self._episode = EpisodeFolder(folder, number, dtype, self._settings.frame_rate)
            if self._window:
                self._window.set_title(f"alf_async: episode {number}")
        elif message.kind == MessageKind.END:
            ending, dropped_frames = pickle.loads(message.data.data)
            self._finish_episode(ending, dropped_frames + self._skipped_frames)
        elif message.kind == MessageKind.STEP:
            if self._episode:
                self._episode.add_step(message.data)
        elif hurry:
            self._skipped_frames += 1
        else:
            if self._window:
                self._window.show(message.data, is_stale=bytes_waiting > message.data.nbytes)
            self._add_frame(message)

    def _add_frame(self, frame: Message) -> None:
        if self._episode:
            self._episode.add_frame(frame.data, frame.seconds)
        if self._video:
            self._video.add(frame.data, self._began_at + frame.seconds)
            self._next_begins_at = self._began_at + frame.seconds + 1 / self._settings.frame_rate

    def _finish_episode(self, ending: Ending, dropped_frames: int | None) -> None:
        episode, self._episode = self._episode, None
        if episode:
            episode.finish(ending, dropped_frames)

    def handle_events(self) -> None:
        if self._window:
            self._window.handle_events()

    def close(self) -> None:
        with contextlib.ExitStack() as each:
            for output in filter(None, [self._window, self._video]):
                each.callback(output.close)
            self._finish_episode("cut", None)
