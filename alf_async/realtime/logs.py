"""Where the log goes in a process of ours, whatever an env does to `logging`, and however much it writes."""

import logging
import math
import time

_BURST_BYTES = 32_000
_BYTES_PER_SECOND = 200  # 17 MB a day
_NOTE_SECONDS = 60

_logger = logging.getLogger("alf_async")
outlets: list[logging.Handler] = []


class Allowance:
    """How much of somebody else's output gets into the log."""

    def __init__(self) -> None:
        self._left, self._filled_at = float(_BURST_BYTES), time.monotonic()
        self._left_out, self._noted_at = 0, -math.inf

    def available(self) -> int:
        before, self._filled_at = self._filled_at, time.monotonic()
        self._left = min(self._left + (self._filled_at - before) * _BYTES_PER_SECOND, _BURST_BYTES)
        return int(self._left)

    def count(self, shown: int, left_out: int) -> None:
        self._left, self._left_out = self._left - shown, self._left_out + left_out

    def note(self, is_last: bool = False) -> str | None:
        """On what was left out, if that is due."""
        if not self._left_out or (not is_last and time.monotonic() < self._noted_at + _NOTE_SECONDS):
            return None
        left_out, self._left_out, self._noted_at = self._left_out, 0, time.monotonic()
        return f"({left_out:,} bytes of output are left out, so as not to flood the log.)"


class _ToOutlets(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._allowance = Allowance()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            size = 0 if record.name == _logger.name else len(self.format(record))
        except Exception:  # a faulty call of logging must not raise in the env
            return self.handleError(record)
        fits = size <= self._allowance.available()
        self._allowance.count(size * fits, size * (not fits))
        if note := self._allowance.note():
            _pass_on(_logger.makeRecord(_logger.name, logging.INFO, "", 0, note, (), None))
        return _pass_on(record) if fits else None


def _pass_on(record: logging.LogRecord) -> None:
    for outlet in list(outlets):
        if record.levelno >= outlet.level:
            outlet.handle(record)


def log_to(outlet: logging.Handler) -> None:
    outlets[:] = [outlet]
    logging.basicConfig(level=logging.INFO, handlers=[_ToOutlets()], format="%(message)s", force=True)
    logging.captureWarnings(True)


def shield_our_logger() -> None:
    """`dictConfig`, `disable` and the like then concern only the other loggers."""
    vars(_logger).update(isEnabledFor=lambda level: level >= logging.INFO, handle=_pass_on)
