"""Waits for the disk in another thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs one job at a time. A job's error is raised by the next call."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "alf_async writer")
        self._job: Future[None] | None = None

    def is_busy(self) -> bool:
        if self._job and self._job.done():
            self.wait()
        return self._job is not None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._job = self._executor.submit(job)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()
