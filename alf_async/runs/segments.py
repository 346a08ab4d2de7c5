"""A `.npy` file of rows that grows, and that NumPy can read at every moment."""

import ast
import os
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from alf_async.core.errors import StorageError
from alf_async.core.layout import Rows
from alf_async.runs.files import write_atomically, writing

_MAGIC = npy.magic(3, 0)  # the version whose column names may be any Unicode
_PREFIX_BYTES = len(_MAGIC) + 4
_BEFORE_COUNT = "{'shape': ("
_COUNT_DIGITS = 20
_MOST_HEADER_BYTES = 10_000_000


class SegmentWriter:
    """Rows are written first and the count in the header after, so the count never runs ahead of them."""

    def __init__(self, path: Path, dtype: np.dtype[np.void]) -> None:
        text = f"{_BEFORE_COUNT}{0:{_COUNT_DIGITS}},), 'fortran_order': False, 'descr': {dtype.descr!r}}}"
        header = text.encode()
        header += b" " * (-(_PREFIX_BYTES + len(header) + 1) % npy.ARRAY_ALIGN) + b"\n"
        write_atomically(path, _MAGIC + len(header).to_bytes(4, "little") + header, durable=False)
        self.path, self.size, self._count = path, _PREFIX_BYTES + len(header), 0
        self._file = path.open("r+b", buffering=0)

    def append(self, rows: Rows) -> None:
        """Adds all the rows or, on an error, none."""
        descriptor, data = self._file.fileno(), rows.view(np.uint8).data
        with writing(self.path):
            try:
                written = 0
                while written < len(data):
                    written += os.pwrite(descriptor, data[written:], self.size + written)
                count = f"{self._count + len(rows):{_COUNT_DIGITS}}".encode()
                os.pwrite(descriptor, count, _PREFIX_BYTES + len(_BEFORE_COUNT))
            except OSError:
                self._file.truncate(self.size)
                raise
        self.size, self._count = self.size + len(data), self._count + len(rows)

    def close(self) -> None:
        self._file.close()


def read_segment_and_loss(path: Path) -> tuple[Rows, int]:
    """Maps the file's whole rows, read-only, and gives the number that its header counts beyond its end.

    Unlike `np.load`, it takes a file that a power cut shortened. NumPy may also have written it anew.
    """
    try:
        if not path.is_file():
            raise ValueError("it is no file")
        with path.open("rb") as file:
            major, _ = npy.read_magic(file)
            length = min(int.from_bytes(file.read(2 if major == 1 else 4), "little"), _MOST_HEADER_BYTES)
            header = ast.literal_eval(file.read(length).decode("utf-8" if major > 2 else "latin-1"))
            dtype, offset, [counted] = npy.descr_to_dtype(header["descr"]), file.tell(), header["shape"]
            if dtype.hasobject or not dtype.names:
                raise ValueError("it holds no rows of numbers")
            count = min(counted, (path.stat().st_size - offset) // dtype.itemsize)
            rows = np.asarray(np.memmap(file, dtype, "r", offset, (count,))) if count else np.zeros(0, dtype)
            return rows, counted - count
    except (OSError, ValueError, SyntaxError, LookupError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is not a readable file of experience: {error}") from None
