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


class InputFile(NamedTuple):
    """An open file, and the part that it plays in the product."""

    label: str
    opened: Opened
    transposed: bool
    #: Which of the product's axes (m, k, n) the rows and columns of the file lie along.
    axes: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self.opened.shape
        return (cols, rows) if self.transposed else (rows, cols)

    def __str__(self) -> str:
        return f"{self.label} ({self.shape[0]} x {self.shape[1]}{', transposed' * self.transposed})"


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
        opened = cache(partial(open_any, labels=labels))
        left = InputFile(a, opened(a), transpose_a, (1, 0) if transpose_a else (0, 1))
        right = InputFile(b, opened(b), transpose_b, (2, 1) if transpose_b else (1, 2))
        self.members = [left, right]
        (m, k), (rows, n) = left.shape, right.shape
        self.shape = m, k, n
        if k != rows:
            raise ValueError(
                f"cannot multiply {left} by {right}: the inner dimensions {k} and {rows} differ"
            )
        if c is not None:
            self.members.append(addend := InputFile(c, opened(c), False, (0, 2)))
            if addend.shape != (m, n):
                raise ValueError(f"cannot add {addend} to a product of {m} x {n}")

    def arrays(self, chunks: int | None, **options: Any) -> list[MixedArray]:
        """The operands for `gemm`'s `options`. One file gives one array, as X.T @ X needs."""
        for_tol = bool(options.get("tol") or options.get("atol"))
        loaded: dict[tuple[str, Chunks], MixedArray] = {}
        arrays = []
        for member in self.members:
            tiles = self._tiles(member, chunks, for_tol)
            key = member.opened.token, tiles
            if key not in loaded:
                loaded[key] = as_array(member.opened, tiles, options.get("precision"))
            arrays.append(loaded[key].T if member.transposed else loaded[key])
        return arrays

    def _tiles(self, member: InputFile, chunks: int | None, for_tol: bool) -> Chunks:
        if chunks is None and isinstance(member.opened, Store):
            return member.opened.manifest.chunks
        # Other files can be tiled freely, so they take a store's tiles, which then stay whole.
        of_stores = {
            axis: sizes
            for other in self.members
            if isinstance(other.opened, Store)
            for axis, sizes in zip(other.axes, other.opened.manifest.chunks, strict=True)
        }
        wanted = chunks or tuple(of_stores.get(axis, "auto") for axis in member.axes)
        return resolve_chunks(wanted, member.opened.shape, for_tol)
