"""Shows frames on the screen. An env's own "human" mode would sleep inside `step`, and upset the clock."""

import contextlib
import os
import signal
import time

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array
from alf_async.recording.video import as_rgb

_SMALLEST_SIDE = 400  # pixels; smaller pictures are enlarged
_LONGEST_FREEZE_SECONDS = 0.5


class Window:
    """Opens at the first frame. Closing it is a Ctrl-C to the process `owner`."""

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

    def name(self, title: str) -> None:
        self._pygame.display.set_caption(title)

    def show(self, frame: Array, is_stale: bool = False) -> None:
        """Frames that have a newer one behind them are mostly skipped, so that a slow screen catches up."""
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
