"""Tiles of a matrix whose entries lie one after another in a file.

`RawMatrix` avoids memory maps: they count against a worker's memory limit, and a file that
shrinks under one kills the process. Only `StridedView` uses one, since a view of a user's memmap
may have any strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import TiledMatrix

Bytes = NDArray[np.uint8]
#: Fills each row of an array from its offset in a file.
Fill = Callable[[Sequence[int], Bytes], None]

# Up to this many unwanted bytes between two rows are read too, as that beats another request.
_LOCAL_GAP = 4096
_REMOTE_GAP = 2**17
# One read takes at most this many bytes.
LOCAL_BUFFER = 2**20
_REMOTE_BUFFER = 2**24
_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True)
class RawMatrix:
    """A matrix whose entries lie one after another, from `offset` in a file or stream."""

    offset: int
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    column_major: bool = False

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def in_file(self, location: Location, name: str | None = None) -> TiledMatrix:
        """The matrix, if the file is long enough to hold it."""
        size = location.stamp().size
        if self.offset + self.nbytes > size:
            raise Refusal(
                f"the header claims a {self.dtype.name} matrix of shape {self.shape}, which takes "
                f"{self.nbytes} bytes, but only {max(size - self.offset, 0)} are there; "
                "the file is truncated, so copy or write it again"
            )
        return TiledMatrix(self.shape, self.dtype, partial(self._read_file, location), name)

    def _read_file(self, location: Location, rows: slice, cols: slice) -> NDArray[Any]:
        if not location.is_local:
            fill = partial(_fill_remote, *location.filesystem())
            return self._read(fill, _REMOTE_GAP, _REMOTE_BUFFER, rows, cols)
        with open(location.path, "rb", buffering=0) as file:
            return self.read_stream(file, rows, cols)

    def read_stream(self, stream: IO[bytes], rows: slice, cols: slice) -> NDArray[Any]:
        """Read a tile, winding the stream only forward."""
        return self._read(partial(_fill_local, stream), _LOCAL_GAP, LOCAL_BUFFER, rows, cols)

    def _read(self, fill: Fill, gap: int, buffer: int, rows: slice, cols: slice) -> NDArray[Any]:
        """Read a tile by runs. A run is one of its rows, or a column in a column-major file."""
        if self.column_major:
            outer, inner = cols, rows
            line_length = self.shape[0]
        else:
            outer, inner = rows, cols
            line_length = self.shape[1]
        # The stride between runs, their start and their width are all in bytes.
        itemsize = self.dtype.itemsize
        stride = line_length * itemsize
        start = self.offset + outer.start * stride + inner.start * itemsize
        width = (inner.stop - inner.start) * itemsize
        count = outer.stop - outer.start

        runs = np.empty((count, width), np.uint8)
        if width == stride:
            fill([start], runs.reshape(1, -1))
        elif stride - width <= gap and stride <= buffer:
            _fill_across_gaps(fill, runs, start, stride, runs_per_read=buffer // stride)
        else:
            fill(range(start, start + count * stride, stride), runs)
        tile = runs.view(self.dtype)
        return tile.T if self.column_major else tile


@dataclass(frozen=True)
class StridedView:
    """A matrix in a local file, with NumPy's strides from its first entry at `offset`."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, rows: slice, cols: slice) -> NDArray[Any]:
        """Copy a tile. The file is mapped only for the time of this call."""
        mapped = np.memmap(self.path, np.uint8, "r")
        whole: NDArray[Any] = np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)
        return whole[rows, cols].copy()


def _fill_across_gaps(fill: Fill, runs: Bytes, start: int, stride: int, runs_per_read: int) -> None:
    """Read several runs at a time with the gaps between them, and drop the gaps."""
    count, width = runs.shape
    scratch = np.empty((min(runs_per_read, count), stride), np.uint8)
    for first in range(0, count, len(scratch)):
        taken = min(len(scratch), count - first)
        # The gap after the last run is left out, as it may reach past the end of the file.
        length = (taken - 1) * stride + width
        fill([start + first * stride], scratch.reshape(1, -1)[:, :length])
        runs[first : first + taken] = scratch[:taken, :width]


def _fill_local(stream: Any, offsets: Sequence[int], runs: Bytes) -> None:
    for offset, run in zip(offsets, runs, strict=True):
        stream.seek(offset)
        while len(run):
            # A compressed stream copies what it reads, so short reads bound its memory.
            filled = stream.readinto(run[:LOCAL_BUFFER])
            run = _advance(run, filled)


def _fill_remote(filesystem: Any, path: str, offsets: Sequence[int], runs: Bytes) -> None:
    """A request can name only one range, so many requests are sent together."""
    width = min(runs.shape[1], _REMOTE_BUFFER)
    batch = min(_REQUESTS_AT_ONCE, _REMOTE_BUFFER // width)
    for first in range(0, len(runs), batch):
        starts = list(offsets[first : first + batch])
        ends = [start + width for start in starts]
        answers = filesystem.cat_ranges([path] * len(starts), starts, ends)
        for offset, run, data in zip(starts, runs[first:], answers, strict=False):
            end = offset + len(run)
            while len(run):
                # An answer may be an exception. Asking again gets the rest, or raises the cause.
                if not isinstance(data, bytes):
                    at = end - len(run)
                    data = filesystem.cat_file(path, start=at, end=min(at + width, end))
                if len(data) > min(width, len(run)):
                    raise Refusal("the server does not serve parts of a file; download it first")
                run[: len(data)] = np.frombuffer(data, np.uint8)
                run = _advance(run, len(data))
                data = None


def _advance(run: Bytes, filled: int) -> Bytes:
    """The part of `run` that is still empty after a read gave `filled` bytes."""
    if not filled:
        raise Refusal("the file is truncated; copy or write it again")
    return run[filled:]
