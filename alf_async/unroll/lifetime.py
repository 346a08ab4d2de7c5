"""Sees that no unroller drives its plant on after the program is done with it."""

import functools
import multiprocessing.util
import os
import threading
from collections.abc import Callable

_open: list["Lifetime"] = []


class Lifetime:
    """One unroller's entry in the list of those that are open."""

    def __init__(self, ask_to_stop: Callable[[bool], None], close: Callable[[], None]) -> None:
        self.ask_to_stop, self._pid = ask_to_stop, os.getpid()
        self.last_user = threading.current_thread()
        _open.append(self)
        _watch_main_thread(self._pid)
        # Unlike atexit, this runs before multiprocessing waits for children, and in its own processes too.
        self._at_exit = multiprocessing.util.Finalize(None, close, exitpriority=10)

    @property
    def is_ours(self) -> bool:
        """It is false in a forked copy, which must leave the plant alone."""
        return os.getpid() == self._pid

    def end(self) -> None:
        _open.remove(self)
        self._at_exit.cancel()


def ask_all_to_stop(hurry: bool) -> None:
    """Reaches unrollers that are still starting too. A signal handler may call it."""
    for lifetime in _open.copy():
        lifetime.ask_to_stop(hurry)


@functools.cache
def _watch_main_thread(pid: int) -> None:
    """Exit handlers wait for all other threads, such as a camera's, which may never end."""

    def stop_the_abandoned() -> None:
        threading.main_thread().join()
        for lifetime in _open.copy():
            if lifetime.is_ours and not lifetime.last_user.is_alive():
                lifetime.ask_to_stop(False)

    threading.Thread(target=stop_the_abandoned, name="alf_async exit watch", daemon=True).start()
