"""`MatrixFile`: an opened matrix, which reads tiles and notices changes to its files."""

from typing import Any

import numpy as np
from dask.tokenize import tokenize
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal, blame_file
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import TiledMatrix, WholeMatrix
from dask_gemm_mp.storage.stamps import Stamp


class MatrixFile:
    """A matrix in a file. It holds no open handle, so it can be pickled and shared by threads.

    If the format cannot be read in parts, `in_memory` holds the whole matrix. Otherwise
    `in_memory` is None, and a call with two slices reads that tile.

    `watched` is the main file, with its stamp at the time of opening. It is None if the reader
    in `contents` notices every change by itself.
    """

    def __init__(
        self,
        path: str,
        kind: str,
        contents: TiledMatrix | WholeMatrix,
        watched: tuple[Location, Stamp] | None,
    ) -> None:
        self.path = path
        self.kind = kind
        self.name = contents.name
        self._watched = watched
        self._contents: Any
        self.in_memory: Any
        version: object
        if isinstance(contents, WholeMatrix):
            self._contents = self.in_memory = contents.values
            version = contents.values.shape
        else:
            self._contents = contents
            self.in_memory = None
            version = contents.version
        self.shape: tuple[int, int] = self._contents.shape
        dtype: np.dtype[Any] = self._contents.dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        stamp = watched[1] if watched else None
        #: This changes when the file does.
        self.token = tokenize(path, self.name, repr(stamp), version)

    def __call__(self, rows: slice, cols: slice) -> NDArray[Any]:
        """Read ``matrix[rows, cols]`` into a new array. The slices have step 1."""
        down = range(self.shape[0])[rows]
        across = range(self.shape[1])[cols]
        if down.step != 1 or across.step != 1:
            raise ValueError(f"a tile is read with slices of step 1, not {rows} and {cols}")
        if not down or not across:
            return np.empty((len(down), len(across)), self.dtype)
        rows = slice(down.start, down.stop)
        cols = slice(across.start, across.stop)
        with blame_file(self.path):
            self._check_unchanged()
            try:
                tile = self._contents.read(rows, cols)
            finally:
                # A writer may have started meanwhile, and is then the true cause of any error.
                self._check_unchanged()
        return np.asarray(tile, self.dtype)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return type(self).__name__, self.token

    def _check_unchanged(self) -> None:
        if self._watched is not None:
            _check_main_file(*self._watched)
        for file, stamp in self._contents.others:
            if not file.exists() or not stamp.matches(file.stamp()):
                raise Refusal(
                    f"it draws on {file.path}, which has changed or gone since it was opened; "
                    "load it again"
                )


def _check_main_file(file: Location, then: Stamp) -> None:
    now = file.stamp()
    if now.size < then.size:
        raise Refusal(
            f"the file has changed on disk since it was opened: it was truncated from {then.size} "
            f"to {now.size} bytes; load it again once it is complete"
        )
    if not now.matches(then):
        raise Refusal("the file has changed on disk since it was opened; load it again")
