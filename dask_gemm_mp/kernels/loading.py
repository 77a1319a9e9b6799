"""Turning what users give us into tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_gemm_mp import devices
from dask_gemm_mp.devices import Array, device_of, library_of, move
from dask_gemm_mp.formats import FLOAT64, Codes, Format, exact_format
from dask_gemm_mp.tile import Block, Region, Tile
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.memory import transposed

TileFunction = Callable[[slice, slice], Any]

#: Rounding moves a kernel's values by less than this share of the largest.
MOST_ROUNDING = 1e-3
#: This many rows at a time are compared with columns. More would collide in the cache.
_COMPARED_ROWS = 32


@dataclass(frozen=True, eq=False)
class SparseTiles:
    """A tile function that holds only the entries of some tiles of a sparse matrix."""

    #: For the rows' and columns' (start, stop) of a tile: its values, their rows and their columns.
    entries: dict[tuple[int, ...], tuple[Any, Any, Any]]

    def __call__(self, rows: slice, cols: slice) -> Any:
        shape = rows.stop - rows.start, cols.stop - cols.start
        if (found := self.entries.get(self.key(rows, cols))) is None:
            return np.zeros(shape, np.float32)
        values, i, j = found
        return scipy.sparse.coo_array((values, (i - rows.start, j - cols.start)), shape)

    @staticmethod
    def key(rows: slice, cols: slice) -> tuple[int, ...]:
        return rows.start, rows.stop, cols.start, cols.stop


@dataclass(frozen=True, eq=False)
class KernelTiles:
    """A tile function that applies a kernel to the points of a tile's rows and columns."""

    kernel: Callable[[Any, Any], Any]
    #: For the (start, stop) of each tile row, and of each tile column, its points.
    rows: dict[tuple[int, int], Any]
    cols: dict[tuple[int, int], Any]
    #: For each tile row, what to add to its diagonal; None unless the matrix is symmetric.
    nugget: dict[tuple[int, int], Any] | None
    format: Format  #: The format that was promised to hold the kernel's values.
    #: Where the kernel gets its points. They wait on the host, as a scheduler need not have CuPy.
    device: str

    def __call__(self, rows: slice, cols: slice) -> Any:
        x, y = self.rows[rows.start, rows.stop], self.cols[cols.start, cols.stop]
        if 0 in (shape := (x.shape[0], y.shape[0])):
            return np.zeros(shape, self.format.dtype)
        device = "gpu" if self.device == "gpu" and devices.gpu_available() else "cpu"
        # The kernel gets copies, which it may change.
        raw = self.kernel(move(x.copy(), device), move(y.copy(), device))
        if self.nugget is None or rows != cols:
            return raw
        result = _symmetric(_to_tile(raw, shape, self.format).values())
        noise = self.nugget[rows.start, rows.stop]
        noise = move(noise, device_of(result)) if np.ndim(noise) else noise
        library_of(result).fill_diagonal(result, result.diagonal() + noise)
        if self.format.itemsize < 4:  # CuPy lacks most of these dtypes.
            result = move(result, "cpu")
        return result.astype(self.format.dtype, copy=False)

    def within(self, region: Region) -> KernelTiles:
        """Only what `region` needs. Tasks share the arrays, so a graph holds each point once."""
        rows, cols = (
            {(a, a + n): points[a, a + n] for a, n in zip(span.starts, span.sizes, strict=True)}
            for points, span in ((self.rows, region.rows), (self.cols, region.cols))
        )
        nugget = self.nugget and {key: self.nugget[key] for key in rows if key in cols}
        return replace(self, rows=rows, cols=cols, nugget=nugget)


def is_symmetric(values: Array) -> bool:
    """Whether a square array equals its transpose. Each pair of entries is compared once."""
    step = _COMPARED_ROWS if type(values) is np.ndarray else max(len(values), 1)
    return all(
        (values[: n + step, n : n + step] == values[n : n + step, : n + step].T).all()
        for n in range(0, len(values), step)
    )


def _symmetric(values: Array) -> Array:
    """A new array with the upper triangle of `values`, which must be nearly symmetric, mirrored."""
    if is_symmetric(values):
        return values.copy()
    xp, mirror = library_of(values), transposed(values)
    if abs(values - mirror).max() > MOST_ROUNDING * abs(values).max():
        raise ValueError("the kernel is not symmetric; give the points as y too")
    return xp.where(xp.tri(len(values), dtype=bool), mirror, values)


@dataclass(frozen=True)
class LazyBlock:
    """The tiles of a region, each made from its source when it is asked for."""

    region: Region
    codes: Codes  #: The formats to hold them in. Tiles that are ZERO are never made.
    format: Format  #: The format that was promised to hold the source's values.
    #: A function, or a list of the tiles in row-major order.
    source: TileFunction | Sequence[Any]

    def dense_tile(self, at: Index) -> Tile:
        region, source = self.region, self.source
        try:
            if callable(source):
                raw = source(*region.placed(at))
            else:
                raw = source[at[0] * region.numblocks[1] + at[1]]
            return _to_tile(raw, region.tile_shape(at), self.format)
        except Exception as error:
            _name_tile(
                error, (region.rows.tiles[at[0]], region.cols.tiles[at[1]]), *region.placed(at)
            )
            raise

    def whole(self) -> Block:
        return Block.build(
            self.region, self.codes, lambda at, _: self.dense_tile(at)
        ).with_extents()


def load(region: Region, codes: Codes, fmt: Format, source: TileFunction | Sequence[Any]) -> Block:
    """All tiles of that `LazyBlock`."""
    return LazyBlock(region, codes, fmt, source).whole()


def _name_tile(error: Exception, index: Index, rows: slice, cols: slice) -> None:
    """Say where `error` arose, and keep its type so that callers can still catch it."""
    where = f"in tile {index}, rows {rows.start}:{rows.stop}, columns {cols.start}:{cols.stop}"
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error} ({where})",)
    else:
        error.add_note(where)


def check_unmasked(values: object) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            "the input has masked entries; fill them first, as with np.ma.filled(x, 0)"
        )


def real_values(raw: Any) -> Any:
    """Anything that a tile can be made of, as a float64 NumPy array with the same values."""
    return _to_tile(raw, np.shape(raw), FLOAT64).on("cpu").values()


def _to_tile(raw: Any, shape: tuple[int, int], fmt: Format) -> Tile:
    check_unmasked(raw)
    if scipy.sparse.issparse(raw):
        raw = raw.toarray()
    elif hasattr(raw, "todense"):
        raw = raw.todense()
    values = raw if device_of(raw) == "gpu" else np.asarray(raw)
    if values.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, got one of shape {values.shape}")
    own = exact_format(values.dtype, narrow=True)
    check_integers(values)
    if own.digits > fmt.digits and (
        values.dtype.kind == "f" or bool((values.astype(fmt.dtype) != values).any())
    ):
        raise TypeError(
            f"expected {fmt.name} values but got {values.dtype}, which would be rounded; "
            "declare the input's real dtype"
        )
    return Tile.of(values.astype(own.dtype, copy=False)).on(devices.current.get())


def check_integers(values: Array) -> None:
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and values.size:
        extreme = max(int(values.max()), int(values.min()), key=abs)
        if abs(extreme) > 2**53:
            raise ValueError(
                f"the integer {extreme} is past 2**53, where float64 is no longer exact; "
                "convert the input with astype(float) to accept the rounding"
            )
