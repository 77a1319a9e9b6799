"""Scalings of a matrix's rows, columns or all entries, which are kept beside its tiles.

Rounding scaled tiles to their formats again would change the values, and widening them would take
more memory. So the tiles stay as they are, and each use applies the scales.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from dask_gemm_mp.tile.devices import Floats

#: Scales whose product has log2 beyond this may overflow, so they are applied one after the other.
_LARGEST_LOG_SCALE = 100


class Scale(NamedTuple):
    """One multiplication or division."""

    ufunc: np.ufunc
    #: A Python float, or a NumPy or dask array that is a scalar, one row or one column.
    by: Any

    @classmethod
    def of(cls, ufunc: np.ufunc, by: Any) -> Scale:
        """Make a scale with its own copy of `by`, as the caller may change that afterwards."""
        if isinstance(by, float):
            return cls(ufunc, by)
        by = by.copy()
        if by.ndim == 1:  # NumPy broadcasts a vector as a row.
            by = by[None]
        return cls(ufunc, by)

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.by, da.Array)

    @property
    def T(self) -> Scale:
        return self._replace(by=self.by.T) if np.ndim(self.by) else self

    def select(self, rows: slice, cols: slice) -> Scale:
        """Return the scale of a slice of the matrix."""
        if not np.ndim(self.by):
            return self
        height, width = self.by.shape
        # An axis of length 1 is broadcast, so it serves any slice.
        own_rows = rows if height > 1 else slice(None)
        own_cols = cols if width > 1 else slice(None)
        return self._replace(by=self.by[own_rows, own_cols])


def is_scale(value: Any, shape: tuple[int, int]) -> bool:
    """Whether `value` is a real scalar, row or column that broadcasts to `shape`."""
    if type(value) is not np.ndarray and not isinstance(value, da.Array):
        return False
    if value.ndim > 2 or value.shape == shape or not all(shape):
        return False
    own = (1, 1, *value.shape)[-2:]
    fits = 1 in own and all(n in (1, m) for n, m in zip(own, shape, strict=True))
    return fits and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8


def apply_scale(values: Any, ufunc: np.ufunc, by: Any) -> Any:
    """Scale a NumPy array, in place unless its dtype must widen."""
    in_place = np.result_type(values, by) == values.dtype
    # A number is applied in float64, as it need not even lie in float32's range.
    factor = np.float64(by) if type(by) is float else by
    return ufunc(values, factor, out=values if in_place else None)


def scaled_dtype(dtype: np.dtype[Any], scales: Sequence[Scale]) -> np.dtype[Any]:
    return np.result_type(dtype, *(getattr(by, "dtype", by) for _, by in scales))


def compute_scales(scales: Sequence[Scale]) -> tuple[Scale, ...]:
    """Return `scales` with NumPy arrays in place of dask arrays. This blocks if there are any."""
    if not any(scale.is_lazy for scale in scales):
        return tuple(scales)
    values = dask.compute(*(scale.by for scale in scales))
    # A computed scalar stays an array, as `np.float64` would pass for a float and lose its dtype.
    return tuple(
        scale._replace(by=np.asarray(by)) if scale.is_lazy else scale
        for scale, by in zip(scales, values, strict=True)
    )


def combine_sides(scales: Sequence[Scale], shape: tuple[int, int]) -> tuple[Floats, Floats] | None:
    """Return a factor for each row and one for each column, or None if any is of extreme size."""
    rows = np.ones((shape[0], 1))
    cols = np.ones((1, shape[1]))
    with np.errstate(all="ignore"):
        for ufunc, by in scales:
            side = cols if np.ndim(by) and by.shape[1] != 1 else rows
            ufunc(side, by, out=side)
            # An extreme `by` may make a factor underflow to 0, which `side` alone would not show.
            if not (_is_ordinary(by) and _is_ordinary(side)):
                return None
    return rows.ravel(), cols.ravel()


def combine_numbers(scales: Sequence[Scale]) -> float | None:
    """Return the product of `scales`, if all are numbers and it is of ordinary size."""
    if not all(isinstance(scale.by, float) for scale in scales):
        return None
    sides = combine_sides(scales, (1, 1))
    if sides is None:
        return None
    rows, _ = sides
    number = float(rows[0])
    return None if number == 0 else number


def _is_ordinary(factors: Any) -> bool:
    """Whether each factor is zero, or far from overflow and underflow."""
    sizes = np.abs(np.asarray(factors, np.float64))
    return bool((np.abs(np.log2(sizes[sizes != 0])) < _LARGEST_LOG_SCALE).all())
