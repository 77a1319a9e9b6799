"""Turning what users give us into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy.sparse

from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8, Range
from dask_gemm_mp.matrix.kernel_rounding import agree, roundoff
from dask_gemm_mp.tile import Block, DenseTile, Region, Span, devices, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, device_of, library_of, move
from dask_gemm_mp.tile.formats import FLOAT64, FORMATS, INT8, ZERO, Codes, Format, exact_format
from dask_gemm_mp.tile.memory import transposed

TileFunction = Callable[[slice, slice], Any]
#: How a kernel is called for points with themselves: as k(x), k(x, x), or k(x, x.copy()).
OwnCall = Literal["alone", "twice", "copies"]

#: Of a tile off the diagonal, this many rows and as many columns are checked for symmetry.
_MIRRORED_LINES = 4
#: This many rows at a time are compared with columns. More would collide in the cache.
_COMPARED_ROWS = 32


@dataclass(frozen=True, eq=False)
class SparseTiles:
    """A tile function that holds only the entries of some tiles of a sparse matrix."""

    #: The values, rows and columns of each tile's entries, by the tile's `key`.
    entries: dict[tuple[int, ...], tuple[Any, Any, Any]]

    def __call__(self, rows: slice, cols: slice) -> Any:
        shape = rows.stop - rows.start, cols.stop - cols.start
        if (found := self.entries.get(self.key(rows, cols))) is None:
            return np.zeros(shape, np.int8)
        values, i, j = found
        return scipy.sparse.coo_array((values, (i - rows.start, j - cols.start)), shape)

    @staticmethod
    def key(rows: slice, cols: slice) -> tuple[int, ...]:
        return rows.start, rows.stop, cols.start, cols.stop


@dataclass(frozen=True, eq=False)
class KernelTiles:
    """A tile function that applies a kernel to the points of a tile's rows and columns."""

    kernel: Callable[..., Any]
    #: The points of each tile row, and of each tile column, by its (start, stop).
    rows: dict[tuple[int, int], Any]
    cols: dict[tuple[int, int], Any]
    #: What to add to the diagonal in each tile row. It is None unless the matrix is symmetric.
    nugget: dict[tuple[int, int], Any] | None
    format: Format  #: The format that was promised to hold the kernel's values.
    #: Where the kernel gets its points. They wait on the host, as a scheduler need not have CuPy.
    device: str
    own_call: OwnCall = "copies"  #: How a symmetric matrix gets the tiles on its diagonal.
    #: Whether all of a tile is checked for symmetry, and not just some of its rows and columns.
    checks_all: bool = False

    def __call__(self, rows: slice, cols: slice) -> Any:
        x = self.rows[rows.start, rows.stop]
        y = self.cols[cols.start, cols.stop]
        shape = x.shape[0], y.shape[0]
        if 0 in shape:
            return np.zeros(shape, self.format.dtype)
        if self.nugget is None:
            return self._evaluate(x, y)
        if rows == cols:
            return self._make_diagonal_tile(x, self.nugget[rows.start, rows.stop])
        raw = self._evaluate(x, y)
        values = _to_tile(raw, shape, self.format).values()
        for i, j in self._choose_parts_to_check(rows, cols):
            mirror = self._evaluate_in_float64(y[j], x[i])
            self._check_mirror(values[i, j], mirror.T, x[i], y[j], roundoff(raw, x))
        return raw

    def _copy_points(self, points: Any) -> Any:
        """Copy `points` to the kernel's device. The kernel may change what it is given."""
        on_gpu = self.device == "gpu" and devices.gpu_available()
        return move(points.copy(), "gpu" if on_gpu else "cpu")

    def _evaluate(self, x: Any, y: Any) -> Any:
        return self.kernel(self._copy_points(x), self._copy_points(y))

    def _evaluate_in_float64(self, x: Any, y: Any) -> Array:
        return _to_tile(self._evaluate(x, y), (x.shape[0], y.shape[0]), FLOAT64).values()

    def _make_diagonal_tile(self, x: Any, noise: Any) -> Array:
        """Make a tile that is symmetric bit for bit, with `noise` added to its diagonal."""
        raw = call_on_own(self.kernel, self._copy_points(x), self.own_call)
        values = _to_tile(raw, (x.shape[0], x.shape[0]), self.format).values()
        xp = library_of(values)
        if is_symmetric(values):
            result = values.copy()
        else:
            mirror = transposed(values)
            self._check_mirror(values, mirror, x, x, roundoff(raw, x))
            result = xp.where(xp.tri(len(values), dtype=bool), mirror, values)
        if np.ndim(noise):
            noise = move(noise, device_of(result))
        xp.fill_diagonal(result, result.diagonal() + noise)
        if self.format.itemsize < 4:  # CuPy lacks most of these dtypes.
            result = move(result, "cpu")
        return result.astype(self.format.dtype, copy=False)

    def _choose_parts_to_check(self, rows: slice, cols: slice) -> list[tuple[slice, slice]]:
        """Choose the parts of a tile whose mirror images are evaluated too.

        They are a few whole rows and columns, so every point takes part in the check.
        """
        whole = slice(None)
        if self.checks_all:
            return [(whole, whole)]
        # The seed makes other tiles of the same points start at other lines.
        generator = np.random.default_rng((rows.start, cols.start))

        def choose_lines(side: slice) -> slice:
            step = max((side.stop - side.start) // _MIRRORED_LINES, 1)
            return slice(int(generator.integers(step)), None, step)

        return [(choose_lines(rows), whole), (whole, choose_lines(cols))]

    def _check_mirror(self, values: Array, mirror: Array, x: Any, y: Any, eps: float) -> None:
        """Raise an error unless `values` and `mirror` differ only by the kernel's rounding."""

        def evaluate_stretched(factor: float) -> Array:
            # Only the change counts, as `values` may hold noise that kernel(x, y) lacks.
            stretched = self._evaluate_in_float64(x * factor, y * factor)
            changed: Array = values + (stretched - self._evaluate_in_float64(x, y))
            return changed

        if not agree(values, mirror, eps, evaluate_stretched):
            raise ValueError(
                "the kernel is not symmetric, or its values depend on the other points that it is "
                "given: kernel(a, b) is not kernel(b, a).T. Give y=x for an unsymmetric matrix"
            )

    def within(self, region: Region) -> KernelTiles:
        """Keep only what `region` needs. Tasks share the arrays, so a graph has each point once."""
        rows = _select_points(self.rows, region.rows)
        cols = _select_points(self.cols, region.cols)
        nugget = None
        if self.nugget is not None:
            nugget = {key: self.nugget[key] for key in rows if key in cols}
        return replace(self, rows=rows, cols=cols, nugget=nugget)


def _select_points(points: dict[tuple[int, int], Any], span: Span) -> dict[tuple[int, int], Any]:
    keys = ((start, start + size) for start, size in zip(span.starts, span.sizes, strict=True))
    return {key: points[key] for key in keys}


def call_on_own(kernel: Callable[..., Any], points: Any, how: OwnCall) -> Any:
    """Evaluate the kernel for `points` with themselves."""
    if how == "alone":
        return kernel(points)
    return kernel(points, points if how == "twice" else points.copy())


def is_symmetric(values: Array) -> bool:
    """Whether a square array equals its transpose. Each pair of entries is compared once."""
    step = _COMPARED_ROWS if type(values) is np.ndarray else max(len(values), 1)
    return all(
        (values[: n + step, n : n + step] == values[n : n + step, : n + step].T).all()
        for n in range(0, len(values), step)
    )


@dataclass(frozen=True)
class Integers:
    """How to load a source of integers."""

    largest: int  #: The bound that was promised for their magnitudes.
    narrows: bool  #: Whether tiles that fit int8 get it, in place of the format in the map.


@dataclass(frozen=True)
class LazyBlock:
    """The tiles of a region, each made from its source when it is asked for."""

    region: Region
    codes: Codes  #: The formats to hold them in. Tiles that are ZERO are never made.
    format: Format  #: The format that was promised to hold the source's values.
    #: A function, or a list of the tiles in row-major order.
    source: TileFunction | Sequence[Any]
    #: This is set if the source has integers, which `codes` must hold exactly.
    integers: Integers | None = None

    def dense_tile(self, at: Index) -> DenseTile:
        if self.integers is not None:
            return _cast_to_tile(*self._read_integers(at))
        with self._naming_tile(at):
            return _to_tile(self._read(at), self.region.tile_shape(at), self.format)

    def whole(self) -> Block:
        # Tiles that are made already only need to be copied, which is not worth more threads.
        entries = math.prod(self.region.shape) if callable(self.source) else 0
        with parallel.on_host_cores(entries):
            if self.integers is not None and self.integers.narrows:
                block = self._build_narrowest()
            else:
                block = Block.build(self.region, self.codes, lambda at, _: self.dense_tile(at))
        return block.with_extents()

    def _build_narrowest(self) -> Block:
        """Read all tiles first, as their values decide how much memory the block takes."""
        positions = [at for at, _ in self.region if self.codes[at] != ZERO.code]
        entries = math.prod(self.region.shape)
        results = parallel.each(self._read_integers, positions, entries)
        read = dict(zip(positions, results, strict=True))
        codes = self.codes.copy()
        for at, (_, fmt) in read.items():
            codes[at] = fmt.code
        return Block.build(self.region, codes, lambda at, _: _cast_to_tile(*read.pop(at)))

    def _read(self, at: Index) -> Any:
        if callable(self.source):
            return self.source(*self.region.placed(at))
        return self.source[at[0] * self.region.numblocks[1] + at[1]]

    def _read_integers(self, at: Index) -> tuple[Array, Format]:
        """Return a tile's checked values, and the narrowest format that it may have."""
        assert self.integers is not None
        with self._naming_tile(at):
            values = _to_array(self._read(at), self.region.tile_shape(at))
            return _narrow_integers(values, FORMATS[self.codes[at]], self.integers.largest)

    @contextmanager
    def _naming_tile(self, at: Index) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _name_tile(error, self.region.index(at), *self.region.placed(at))
            raise


def load(
    region: Region,
    codes: Codes,
    fmt: Format,
    source: TileFunction | Sequence[Any],
    integers: Integers | None = None,
) -> Block:
    """Make all tiles of the `LazyBlock` with these fields."""
    return LazyBlock(region, codes, fmt, source, integers).whole()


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
    """Turn anything that a tile can be made of into a float64 NumPy array with the same values."""
    return _to_tile(raw, np.shape(raw), FLOAT64).on("cpu").values()


def _to_array(raw: Any, shape: tuple[int, int]) -> Array:
    """Make a dense array of `raw`, and check its `shape`."""
    check_unmasked(raw)
    if scipy.sparse.issparse(raw):
        raw = raw.toarray()
    elif hasattr(raw, "todense"):
        raw = raw.todense()
    values = move(raw) if device_of(raw) == "gpu" else np.asarray(raw)
    if values.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, got one of shape {values.shape}")
    return values


def _to_tile(raw: Any, shape: tuple[int, int], fmt: Format) -> DenseTile:
    """Make a tile of `raw` in its own format, and check its `shape` and that `fmt` holds it."""
    values = _to_array(raw, shape)
    own = exact_format(values.dtype, narrow=True)
    check_integers(values)
    if own.digits > fmt.digits and _may_be_rounded(values, fmt):
        raise TypeError(
            f"expected {fmt.name} values but got {values.dtype}, which would be rounded; "
            "declare the input's real dtype"
        )
    return _cast_to_tile(values, own)


def _cast_to_tile(values: Array, fmt: Format) -> DenseTile:
    return DenseTile.of(values.astype(fmt.dtype, copy=False)).on(devices.current.get())


def _narrow_integers(values: Array, fmt: Format, largest: int) -> tuple[Array, Format]:
    """Return `values` in int8 if they fit, and else as they are with the format `fmt`.

    Raise an error unless they are whole numbers, up to `largest` in magnitude, that `fmt` holds.
    """
    if values.dtype == np.int8 and largest >= LARGEST_INT8:
        return values, INT8
    exact_format(values.dtype)  # This refuses what is not a real number.
    if values.dtype.kind not in "biu":
        wide = values.astype(np.float64)
        xp = library_of(wide)
        if not (xp.isfinite(wide) & (xp.rint(wide) == wide)).all():
            raise TypeError(
                f"expected integers but got other {values.dtype} values; "
                "declare the input's real dtype"
            )
    found = Range.of(values)
    if found.largest > LARGEST_EXACT:
        check_integers(values)
    if found.largest > largest or (fmt is INT8 and not found.fits_int8):
        extreme = found.high if found.high == found.largest else found.low
        raise TypeError(
            f"got the {values.dtype} value {extreme}, which the declared dtype does not hold; "
            "declare the input's real dtype"
        )
    return (values.astype(np.int8, copy=False), INT8) if found.fits_int8 else (values, fmt)


def _may_be_rounded(values: Array, fmt: Format) -> bool:
    """Whether a narrower `fmt` is unfit for `values`. Only integers are judged by their values."""
    return values.dtype.kind == "f" or bool((values.astype(fmt.dtype) != values).any())


def check_integers(values: Array) -> None:
    """Refuse 64-bit integers that float64 may not hold exactly."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and values.size:
        extreme = max(int(values.max()), int(values.min()), key=abs)
        if abs(extreme) > 2**53:
            raise ValueError(
                f"the integer {extreme} is past 2**53, where float64 is no longer exact; "
                "convert the input with astype(float) to accept the rounding"
            )
