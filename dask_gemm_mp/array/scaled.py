"""A matrix with scaled rows or columns: a dask array that remembers the compact matrix inside it.

Rounding the scaled tiles to their formats again would change the values, and released programs
rely on both those and on a true dask array. So the tiles stay as they are, beside their scales.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from dask_gemm_mp.array import protocols
from dask_gemm_mp.runtime.callers import OneTypeToXarray
from dask_gemm_mp.tile.devices import Floats

#: Scales whose product has log2 beyond this may overflow, so Dask applies them to dense chunks.
_LARGEST_LOG_SCALE = 100


class Scale(NamedTuple):
    """One multiplication or division by a scalar, a row or a column."""

    ufunc: Any
    by: Any

    @property
    def T(self) -> Scale:
        return Scale(
            self.ufunc, np.transpose(np.atleast_2d(self.by)) if np.ndim(self.by) else self.by
        )


def is_scale(value: Any, shape: tuple[int, int]) -> bool:
    """Whether `value` is a real scalar, row or column that broadcasts to `shape`."""
    if type(value) in (int, float):
        return True
    if type(value) is not np.ndarray and not isinstance(value, np.generic | da.Array):
        return False
    own = (1, 1, *value.shape)[-2:]
    fits = value.ndim <= 2 and all(n in (1, m) for n, m in zip(own, shape, strict=True))
    real = value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
    return fits and 1 in own and real and all(shape)


def _operator(ufunc: np.ufunc, name: str) -> Any:
    def method(self: ScaledArray, other: Any) -> Any:
        if self._is_intact and is_scale(other, self._base.shape):
            return scaled(self._base, *self._scales, Scale(ufunc, other))
        return getattr(da.Array, name)(self, other)

    return method


class ScaledArray(da.Array, metaclass=OneTypeToXarray):
    """What ``A * v``, ``A / v`` and ``A / A.norm()`` give for a `MixedArray` A.

    ``persist`` and ``matvec`` work on A's own tiles, which ``precision``, ``ranks`` and ``nbytes``
    describe. Our other functions get the scaled tiles, with their zeros and low ranks.
    """

    _base: Any
    _scales: tuple[Scale, ...]
    _first_name: str

    @property
    def _is_intact(self) -> bool:
        """An assignment changes a dask array in place, and leaves an ordinary one."""
        return bool(self.name == self._first_name)

    __mul__, __rmul__ = _operator(np.multiply, "__mul__"), _operator(np.multiply, "__rmul__")
    __truediv__ = _operator(np.divide, "__truediv__")

    def __matmul__(self, other: Any) -> Any:
        plain = type(other) is np.ndarray or isinstance(other, da.Array)
        if self._is_intact and plain and other.ndim == 2 and other.dtype == self.dtype:
            return protocols.as_dask(self.mp_matmul(other))
        return super().__matmul__(other)

    @property
    def T(self) -> da.Array:
        return scaled(self._base.T, *(s.T for s in self._scales)) if self._is_intact else super().T

    @property
    def nbytes(self) -> Any:
        return self._base.nbytes if self._is_intact else super().nbytes

    def persist(self, **kwargs: Any) -> da.Array:
        """Hold the matrix in its own formats, and the scales beside it."""
        if not self._is_intact:
            return super().persist(**kwargs)  # type: ignore[no-any-return, no-untyped-call]
        return scaled(self._base.persist(**kwargs), *self._known_scales())

    def to_dask(self) -> da.Array:
        """The same values as an ordinary dask array."""
        return self.copy()  # type: ignore[no-any-return, no-untyped-call]

    def matvec(self, x: Any) -> Any:
        """``self @ x`` at once, like `MixedArray.matvec`."""
        x = np.asarray(x)
        if not (sides := self._sides()) or x.ndim not in (1, 2) or len(x) != self.shape[1]:
            return (self.to_dask() @ x).compute()
        product = (sides[0] * self._base.matvec((sides[1] * x.T).T).T).T
        return product.astype(np.result_type(self.dtype, x.dtype), copy=False)

    def norm(self) -> da.Array:
        """The Frobenius norm, summed in float64."""
        return da.linalg.norm(self.astype(np.float64))  # type: ignore[no-any-return, no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        if name in ("precision", "ranks", "tol") and self._is_intact:
            return getattr(self._base, name)
        if name == "_matrix" and (sides := self._sides()):
            return self._base._matrix.scaled(*sides, self.dtype, self.name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _known_scales(self) -> tuple[Scale, ...]:
        """Lazy scales are computed once, when their values are first needed."""
        values = dask.compute(*(scale.by for scale in self._scales))
        self._scales = tuple(s._replace(by=x) for s, x in zip(self._scales, values, strict=True))
        return self._scales

    def _sides(self) -> tuple[Floats, Floats] | None:
        """The factors of all rows and of all columns; None unless they are of ordinary size."""
        if not self._is_intact:
            return None
        sides = np.ones((self.shape[0], 1)), np.ones((1, self.shape[1]))
        with np.errstate(all="ignore"):
            for ufunc, by in self._known_scales():
                side = sides[np.shape(by)[-1:] > (1,)]
                ufunc(side, by, out=side)
                if not (np.abs(np.log2(np.abs(side[side != 0]))) < _LARGEST_LOG_SCALE).all():
                    return None
        return sides[0].ravel(), sides[1].ravel()


def scaled(base: Any, *scales: Scale) -> ScaledArray:
    """The `MixedArray` `base` after each of `scales` in turn."""
    values = protocols.as_dask(base)
    # The caller may change its vector afterwards.
    scales = tuple(s._replace(by=s.by.copy()) if np.ndim(s.by) else s for s in scales)
    for ufunc, by in scales:
        values = ufunc(values, by)
    result = ScaledArray(values.dask, values.name, values.chunks, meta=values)  # type: ignore[no-untyped-call]
    result._base, result._scales, result._first_name = base, scales, values.name
    return result
