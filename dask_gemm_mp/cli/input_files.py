"""A command's input files, which are opened and checked first, and tiled once there are workers."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple

from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.storage.load import Opened, as_array, open_any
from dask_gemm_mp.storage.readers import Labels
from dask_gemm_mp.storage.store import Store
from dask_gemm_mp.tile.maps import Chunks

#: The axes of a product of an m x k matrix and a k x n matrix.
_M, _K, _N = range(3)


class InputFile(NamedTuple):
    """An open file, and the part that it plays in the product."""

    label: str
    opened: Opened
    transposed: bool
    #: The axes of the product that the file's rows and columns lie along.
    axes: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self.opened.shape
        return (cols, rows) if self.transposed else (rows, cols)

    def __str__(self) -> str:
        rows, cols = self.shape
        note = ", transposed" if self.transposed else ""
        return f"{self.label} ({rows} x {cols}{note})"


class InputFiles:
    """The files of A, B and perhaps C, whose shapes are known to fit."""

    def __init__(
        self,
        a: str,
        b: str,
        c: str | None = None,
        transpose_a: bool = False,
        transpose_b: bool = False,
        labels: Labels | None = None,
    ) -> None:
        # A file that is named twice is opened once.
        open_once = cache(partial(open_any, labels=labels))
        left = InputFile(a, open_once(a), transpose_a, axes=(_K, _M) if transpose_a else (_M, _K))
        right = InputFile(b, open_once(b), transpose_b, axes=(_N, _K) if transpose_b else (_K, _N))
        self.files = [left, right]
        m, k = left.shape
        rows, n = right.shape
        self.shape = m, k, n
        if k != rows:
            raise ValueError(
                f"cannot multiply {left} by {right}: the inner dimensions {k} and {rows} differ"
            )
        if c is not None:
            addend = InputFile(c, open_once(c), transposed=False, axes=(_M, _N))
            if addend.shape != (m, n):
                raise ValueError(f"cannot add {addend} to a product of {m} x {n}")
            self.files.append(addend)

    def arrays(self, chunks: int | None, **options: Any) -> list[MixedArray]:
        """The operands of a `gemm` with these `options`.

        A file that is named twice becomes one array, so that `gemm` sees that X.T @ X is symmetric.
        """
        for_tol = bool(options.get("tol") or options.get("atol"))
        loaded: dict[tuple[str, Chunks], MixedArray] = {}
        arrays = []
        for file in self.files:
            tiles = self._choose_tiles(file, chunks, for_tol)
            key = file.opened.token, tiles
            if key not in loaded:
                loaded[key] = as_array(file.opened, tiles, options.get("precision"))
            arrays.append(loaded[key].T if file.transposed else loaded[key])
        return arrays

    def _choose_tiles(self, file: InputFile, chunks: int | None, for_tol: bool) -> Chunks:
        if chunks is not None:
            return resolve_chunks(chunks, file.opened.shape, for_tol)
        if isinstance(file.opened, Store):
            return file.opened.manifest.chunks
        # Any other file can be cut freely. It follows the stores, so that their tiles stay whole.
        sizes_by_axis: dict[int, tuple[int, ...]] = {}
        for other in self.files:
            if isinstance(other.opened, Store):
                sizes_by_axis.update(zip(other.axes, other.opened.manifest.chunks, strict=True))
        wanted = tuple(sizes_by_axis.get(axis, "auto") for axis in file.axes)
        return resolve_chunks(wanted, file.opened.shape, for_tol)


def open_for_pairs(
    x: str, y: str | None, transpose_x: bool, transpose_y: bool, labels: Labels
) -> list[InputFile]:
    """Open X, and Y if there is one, for the product X·Yᵀ."""
    left = InputFile(
        x, open_any(x, labels=labels), transpose_x, (_K, _M) if transpose_x else (_M, _K)
    )
    if y is None:
        return [left]
    right = InputFile(
        y, open_any(y, labels=labels), transpose_y, (_K, _N) if transpose_y else (_N, _K)
    )
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"cannot compare the rows of {left} with those of {right}: "
            f"their lengths {left.shape[1]} and {right.shape[1]} differ"
        )
    return [left, right]
