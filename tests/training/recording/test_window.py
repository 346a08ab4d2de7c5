import contextlib
import os
import signal

import numpy as np
import pygame
import pytest

from alf_async import ConfError
from alf_async.training.recording.writer import Window


def test_it_shows_an_enlarged_frame_and_closing_it_interrupts_its_owner(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    heard = []
    before = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    window = Window(os.getpid())
    try:
        window.show(np.array([[[10], [200]]], np.uint8))
        screen = pygame.display.get_surface()
        assert screen.get_size() == (400, 200)
        assert [screen.get_at((x, 100))[:3] for x in (50, 350)] == [(10,) * 3, (200,) * 3]
        window.handle_events()
        assert heard == []
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        window.handle_events()
    finally:
        window.close()
        signal.signal(signal.SIGINT, before)
    assert heard == [signal.SIGINT]


@pytest.mark.parametrize(("longest_freeze", "expected"), [(1e9, [1, 1, 3]), (0, [1, 2, 3])])
def test_a_stale_frame_is_shown_only_if_the_window_would_freeze(monkeypatch, longest_freeze, expected):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("alf_async.training.recording.writer._LONGEST_FREEZE_SECONDS", longest_freeze)
    shown = []
    with contextlib.closing(Window(os.getpid())) as window:
        for shade, is_stale in [(1, True), (2, True), (3, False)]:
            window.show(np.full((2, 2, 1), shade, np.uint8), is_stale)
            shown.append(pygame.display.get_surface().get_at((0, 0))[0])
    assert shown == expected


def test_without_a_display_it_is_refused(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "none such")
    with pytest.raises(ConfError, match="no display"):
        Window(os.getpid())
