"""`MixedArray`: a dask array in which every tile has its own format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_gemm_mp.array import numpy_dispatch
from dask_gemm_mp.array.collection import BlockedArray
from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.labels import align_for_product, match_assigned, match_axes, slice_labels
from dask_gemm_mp.array.numpy_dispatch import as_dask
from dask_gemm_mp.array.operators import UFUNCS, arithmetic, integer_bound
from dask_gemm_mp.backend.integers import LARGEST_EXACT, check_magnitudes
from dask_gemm_mp.elementwise.integers import may_overflow, with_bound
from dask_gemm_mp.fitting.formats import change_formats
from dask_gemm_mp.matrix import matvec, outputs
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.retile import rechunk_matrix, slice_matrix
from dask_gemm_mp.tile import devices, maps


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Make an operator and its reflection."""
    return (
        lambda self, other: arithmetic(name, self, other),
        lambda self, other: arithmetic(name, other, self),
    )


def _checking_labels(operator: Callable[..., Any]) -> Any:
    """Make Dask's `operator` refuse operands whose labels disagree."""

    def apply(self: Any, other: Any) -> Any:
        match_axes((self, other), "the two operands")
        return operator(self, other)

    return apply


class MixedArray(BlockedArray):
    """A lazy matrix in which every tile has its own format. It is a `dask.array.Array`.

    Make one with `asarray`, `from_function`, `from_kernel`, `standard_normal`, `eye` or `load`.
    ``@``, ``+``, ``-``, ``*``, scaling and slicing give a `MixedArray`. NumPy's functions and the
    methods that it inherits give a plain dask array.

    Examples
    --------
    >>> A = mp.asarray(np.arange(16.0).reshape(4, 4), chunks=2, precision="50D:50S")
    >>> A
    MixedArray<shape=(4, 4), dtype=float64, chunksize=(2, 2), precision=50D:50S>
    >>> (2 * A @ A.T)[:1, :2].compute()
    array([[28., 76.]])
    """

    # What is stored

    @property
    def precision(self) -> maps.PrecisionMap:
        """The format of every tile; of a tile held as factors, the widest that they have.

        If tasks choose how to hold the tiles, a lazy matrix gives the formats of dense ones.
        """
        table = materialize(self._tiles, "settled").table
        return maps.from_codes(table.codes, table.ranks)

    @property
    def tol(self) -> float | None:
        """The ``tol`` that chose the formats, or None if the user did.

        Operators and plain products add no more error than this, times the size of their terms.
        """
        return self._tiles.table.tol

    @property
    def nbytes(self) -> int:
        """The bytes of the stored entries and factors. Of a lazy matrix, it is an upper bound."""
        return int(materialize(self._tiles, "settled").table.bytes.sum())

    @property
    def ranks(self) -> NDArray[np.int64]:
        """For each tile, its rank if ``tol`` holds it as factors U·Vᵀ, and else -1.

        The ranks of a product show once it is persisted. This then waits for its tiles.
        """
        return materialize(self._tiles, "held").table.ranks.copy()

    def __repr__(self) -> str:
        table = materialize(self._tiles, "finished").table
        formats = maps.describe(maps.from_codes(table.codes))
        if not table.is_settled:
            formats = f"at most {formats}"
        ranks = table.ranks[table.ranks >= 0]
        if ranks.size:
            formats += f", factored={ranks.size}/{table.ranks.size}"
            formats += f", ranks={ranks.min()}..{ranks.max()}"
        return (
            f"MixedArray<shape={self.shape}, dtype={self.dtype}, chunksize={self.chunksize}, "
            f"precision={formats}>"
        )

    def _repr_html_(self) -> str:
        from dask_gemm_mp.display import html

        tiles = materialize(self._tiles, "finished")
        return html.array(tiles.table, self.dtype.name, len(tiles.graph.layers))

    def __bool__(self) -> bool:
        raise TypeError("a lazy MixedArray has no truth value; compute it first")

    # The same values in other formats, tiles or positions

    def with_precision(
        self, precision: Any = None, tol: float | None = None, seed: int = 0
    ) -> MixedArray:
        """This matrix in other formats: those of `precision`, or the smallest that meet `tol`.

        Examples
        --------
        >>> mp.standard_normal((8, 8), chunks=4).with_precision(tol=1e-3).precision.shares
        {'float16': 1.0}
        """
        if precision is None and tol is None:
            raise ValueError("with_precision needs precision= or tol=")
        return MixedArray(change_formats(self._matrix, precision, tol, seed), self._labels)

    def copy(self) -> MixedArray:
        """The same tiles, in a matrix that assignments to this one leave alone."""
        return MixedArray(self._tiles, self._labels, self._scales)

    @property
    def T(self) -> MixedArray:
        """The transpose. A product reads it without a copy."""
        tiles = self._tiles if self._tiles.table.structure == "symmetric" else self._tiles.T
        return MixedArray(tiles, self._labels[::-1], [scale.T for scale in self._scales])

    def transpose(self, *axes: Any) -> MixedArray:
        """`T`, unless `axes` names the axes in their present order."""
        # NumPy reads and checks the axes, on an array without entries.
        swapped = np.empty((0, 1)).transpose(*axes).shape == (1, 0)
        return self.T if swapped else self.copy()

    def rechunk(self, chunks: Any = None, *args: Any, **options: Any) -> MixedArray:
        """The same values in other tiles. Where tiles merge, the wider format wins.

        With more arguments, which are those of Dask's ``rechunk``, Dask chooses the tiles.
        """
        # Dask's `sliding_window_view` adds the tiles of axes that do not exist yet.
        extra_axes = isinstance(chunks, tuple) and any(map(np.iterable, chunks[2:]))
        if args or options or extra_axes:
            wanted = "auto" if chunks is None else chunks
            chunks = self.to_dask().rechunk(wanted, *args, **options).chunks
        sizes = resolve_chunks(chunks, self.shape, previous=self.chunks)
        if self.shape == (0, 0):
            # Dask leaves such an array as it is, and its functions count on that.
            return self.copy()
        return MixedArray(rechunk_matrix(self._tiles, sizes), self._labels, self._scales)

    def __getitem__(self, index: Any) -> Any:
        """Ranges give a `MixedArray`; integers, lists and masks give a plain dask array."""
        ranges = _as_ranges(index)
        if ranges is None:
            return numpy_dispatch.take_entries(self.to_dask(), index)
        scales = [scale.select(*ranges) for scale in self._scales]
        tiles = slice_matrix(self._tiles, ranges)
        return MixedArray(tiles, slice_labels(self._labels, ranges), scales)

    def _take_rows(self, order: list[int]) -> MixedArray:
        """The rows in another order. Tiles then mix their rows, so all get `dtype`'s format."""
        values = self.to_dask()[order].rechunk(self.chunks)
        matrix = to_matrix(values).with_table(largest_integer=self._matrix.table.largest_integer)
        rows, columns = self._labels
        assert rows is not None
        return MixedArray(matrix, (tuple(rows[n] for n in order), columns))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Assign as to a dask array. Every tile then has the format of `dtype`."""
        match_assigned(self._labels, index, value)
        array = self.to_dask()
        array[as_dask(index)] = as_dask(value)
        matrix = to_matrix(array)
        old_bound = integer_bound(self)
        new_bound = integer_bound(np.asarray(value) if isinstance(value, list | tuple) else value)
        if old_bound is not None and new_bound is not None:
            matrix = with_bound(matrix, max(old_bound, new_bound))
        self._become(matrix, ())

    # Products

    def mp_matmul(self, other: Any, *args: Any, **options: Any) -> Any:
        """``gemm(self, other, ...)``."""
        from dask_gemm_mp.array.matmul import gemm  # That module imports this one.

        return gemm(self, other, *args, **options)

    def __matmul__(self, other: Any) -> Any:
        return self.mp_matmul(other)

    def __rmatmul__(self, other: Any) -> Any:
        return MixedArray.mp_matmul(other, self)

    def dot(self, other: Any) -> Any:
        """``np.dot(self, other)``, which is ``self @ other`` for matrices and vectors."""
        return _dot(self, other)

    def matvec(self, x: ArrayLike) -> NDArray[Any]:
        """``self @ x`` for a NumPy vector or a few columns: at once, and summed in float64.

        Tiles stay where they are, so persist the matrix before calling this in a loop.

        Examples
        --------
        >>> mp.eye(3, chunks=2).matvec([1, 2, 3])
        array([1., 2., 3.])
        """
        x = align_for_product(self, x)
        if not isinstance(x, MixedArray):
            x = devices.move(array_like(x), "cpu")
        values = np.asarray(x)
        if values.ndim not in (1, 2) or len(values) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {values.shape}")
        if not self._scales and may_overflow(self._tiles, values):
            # Only the planned product checks that sums of integers stay exact.
            return (self @ values).compute()  # type: ignore[no-any-return]
        columns = values[:, None] if values.ndim == 1 else values
        result = self._times_columns(columns.astype(np.float64))
        dtype = np.result_type(self.dtype, self._tiles.working_dtype, values.dtype)
        return result.reshape(len(self), *values.shape[1:]).astype(dtype, copy=False)

    def _times_columns(self, x: devices.Floats) -> devices.Floats:
        self._use_all_workers()
        sides = self._sides() if self._scales else None
        if sides is None:
            return matvec.apply(self._matrix, x)
        rows, cols = sides
        return rows[:, None] * matvec.apply(self._tiles, cols[:, None] * x)

    def rmatvec(self, x: ArrayLike) -> NDArray[Any]:
        """``self.T.matvec(x)``."""
        return self.T.matvec(x)

    # These are the names that SciPy gives them.
    matmat = matvec
    rmatmat = rmatvec

    # Arithmetic

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")

    __pow__ = _checking_labels(BlockedArray.__pow__)
    __mod__ = _checking_labels(BlockedArray.__mod__)
    __floordiv__ = _checking_labels(BlockedArray.__floordiv__)
    __divmod__ = _checking_labels(BlockedArray.__divmod__)
    __eq__ = _checking_labels(BlockedArray.__eq__)
    __ne__ = _checking_labels(BlockedArray.__ne__)
    __lt__ = _checking_labels(BlockedArray.__lt__)
    __le__ = _checking_labels(BlockedArray.__le__)
    __gt__ = _checking_labels(BlockedArray.__gt__)
    __ge__ = _checking_labels(BlockedArray.__ge__)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> MixedArray:
        return self

    # Reductions, which read the tiles as they are stored

    def norm(self) -> da.Array:
        """The Frobenius norm, summed in float64."""
        return outputs.norm(self._for_reduction())

    def diagonal(self) -> da.Array:
        """The main diagonal."""
        return outputs.diagonal(self._for_reduction())

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
        """The sum of a diagonal, in float64 unless `dtype` is given."""
        if (offset, axis1, axis2) == (0, 0, 1):
            entries = self.diagonal()
        else:
            entries = da.diagonal(self.to_dask(), offset, axis1, axis2)
        if dtype is not None:
            return entries.sum(dtype=dtype)
        total = entries.sum(dtype=np.float64)
        return _check_sum(total, abs(entries).sum()) if self._sums_may_round else total

    def sum(self, axis: Any = None, dtype: Any = None, *args: Any, **options: Any) -> Any:
        """The sum along `axis`, or of all entries, in float64 unless `dtype` is given.

        Other arguments, such as ``keepdims``, are those of a dask array's ``sum``.
        """
        if dtype is None and self._sums_may_round:
            terms = self.to_dask()
            total = terms.sum(axis, np.float64, *args, **options)
            keepdims = args[0] if args else options.get("keepdims", False)
            return _check_sum(total, abs(terms).sum(axis, keepdims=keepdims))
        if dtype is not None or args or options:
            dtype = np.float64 if dtype is None else dtype
            return self.to_dask().sum(axis, dtype, *args, **options)
        axes = np.lib.array_utils.normalize_axis_tuple((0, 1) if axis is None else axis, 2)
        if not axes:
            return self.to_dask().astype(np.float64)
        by_rows = self if 1 in axes else self.T
        sums = outputs.row_sums(by_rows._for_reduction())
        return sums.sum() if len(axes) == 2 else sums

    @property
    def _sums_may_round(self) -> bool:
        """Whether it holds integers that may add up to more than float64 keeps exactly."""
        bound = integer_bound(self)
        return bound is not None and bound * self.size > LARGEST_EXACT

    def _for_reduction(self) -> LazyMatrix:
        """Return the values, without waiting for lazy scales."""
        self._use_all_workers()
        if any(scale.is_lazy for scale in self._scales):
            return to_matrix(self.to_dask())
        return self._matrix

    # NumPy's protocols

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:  # type: ignore[override]
        if copy is False:
            raise ValueError("a MixedArray cannot become a NumPy array without a copy")
        return np.asarray(self.compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if kwargs.get("out"):
            raise TypeError(
                "a MixedArray is lazy, so it cannot go with out=, or with += on an ndarray; "
                "for a dask array call to_dask()"
            )
        if method == "__call__" and not kwargs:
            if ufunc is np.matmul:
                return MixedArray.mp_matmul(*inputs)
            # NumPy's scalars and arrays reach our reflected operators this way.
            for name, known in UFUNCS.items():
                if ufunc is known and not isinstance(inputs[0], MixedArray):
                    return arithmetic(name, *inputs)
        if method == "__call__" and ufunc.signature is None:
            match_axes(inputs, "the operands")
        return getattr(ufunc, method)(*as_dask(inputs), **as_dask(kwargs))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.dot and len(args) == 2 and not kwargs:
            return _dot(*args)
        if func in (np.shape, np.ndim):
            return getattr(self, func.__name__)
        return numpy_dispatch.call(func, args, kwargs)


def _check_sum(total: da.Array, magnitudes: da.Array) -> Any:
    """Return `total`, which raises when it is computed if its terms' `magnitudes` are too large."""
    return da.map_blocks(_if_exact, total, magnitudes, dtype=total.dtype)


def _if_exact(total: Any, magnitudes: Any) -> Any:
    check_magnitudes(magnitudes)
    return total


def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return arithmetic("mul", a, b)
    return MixedArray.mp_matmul(a, b)


def _as_ranges(index: Any) -> tuple[slice, slice] | None:
    """Return a slice for each axis, or None if `index` is anything else."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [n for n, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) == 1:
        at = ellipses[0]
        missing_axes = 2 - (len(parts) - 1)
        parts[at : at + 1] = [slice(None)] * missing_axes
    if len(parts) > 2 or not all(isinstance(part, slice) for part in parts):
        return None
    # Only Dask takes floats as bounds.
    if any(isinstance(end, float) for part in parts for end in (part.start, part.stop)):
        return None
    parts += [slice(None), slice(None)]
    return parts[0], parts[1]
