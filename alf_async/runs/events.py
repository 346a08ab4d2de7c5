"""TensorBoard's event file, written without the thread that would block for ever on a full disk."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from alf_async.core.spaces import Array
from alf_async.runs.files import writing

_PREFIX = "events.out.tfevents."
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # of a record: its length and a checksum; another checksum


class EventFile:
    def __init__(self, root_dir: Path, first_step: int) -> None:
        # Readers go by the order of the names, which must hold even if the system's clock is wrong.
        stamps = [path.name.removeprefix(_PREFIX).partition(".")[0] for path in event_paths(root_dir)]
        stamp = max([time.time_ns() // 1000, *(int(each) + 1 for each in stamps if each.isdecimal())])
        self._path = root_dir / f"{_PREFIX}{stamp:016d}.{os.getpid()}"
        with writing(self._path):
            self._records = RecordWriter(self._path.open("wb", buffering=0))
        self._write(file_version="brain.Event:2")
        # Hides the points that a killed run wrote beyond where this one resumes.
        self._write(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, Array]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        values += [Summary.Value(tag=tag, histo=_histogram(data)) for tag, data in histograms.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self._records.close()


def event_paths(root_dir: Path) -> list[Path]:
    """There is one file for each launch, and the oldest comes first."""
    return sorted(root_dir.glob(f"{_PREFIX}*"))


def read_events(path: Path, spacing: int, always: bytes) -> Iterator[Any]:
    """Yields events at least `spacing` bytes apart, the first two, the last, and any that hold `always`.

    It raises OSError at a record that is cut short or does not parse. TensorBoard's own reader parses every
    record and checks its sums in Python, which takes minutes on a long run.
    """
    skipped, due = b"", 0
    try:
        for number, (offset, record) in enumerate(_records(path)):
            if number < 2 or always in record:
                yield Event.FromString(record)
            elif offset >= due:
                skipped, due = b"", offset + spacing
                yield Event.FromString(record)
            else:
                skipped = record
        if skipped:
            yield Event.FromString(skipped)
    except DecodeError as error:
        raise OSError(f"{path} is damaged") from error


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    offset, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while offset < size:
            length = int.from_bytes(file.read(_HEADER_BYTES)[:8], "little")
            end = offset + _HEADER_BYTES + length + _FOOTER_BYTES
            if end > size or not length:
                raise OSError(f"{path} is damaged")
            yield offset, file.read(length + _FOOTER_BYTES)[:length]
            offset = end


def _histogram(data: Array) -> Any:
    """The values must not be negative. Each bucket is twice as wide as the one before."""
    data = data.astype(np.float64)
    counts = np.bincount(np.ceil(np.log2(np.maximum(data, 1))).astype(int))
    return HistogramProto(
        min=data.min(),
        max=data.max(),
        num=len(data),
        sum=data.sum(),
        sum_squares=data @ data,
        bucket_limit=2.0 ** np.arange(len(counts)),
        bucket=counts,
    )
