"""`MixedArray`: a Dask collection in which every tile has its own format."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask import threaded
from dask.base import DaskMethodsMixin, persist
from dask.typing import Key
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from numpy.typing import ArrayLike, NDArray

from dask_gemm_mp.array import protocols
from dask_gemm_mp.array.delegation import LikeDaskArray
from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.labels import UNLABELLED, Labels, align_for_product, match_axes
from dask_gemm_mp.array.operators import UFUNCS, arithmetic
from dask_gemm_mp.elementwise.integers import may_overflow
from dask_gemm_mp.fitting.formats import change_formats
from dask_gemm_mp.matrix import matvec as vectors
from dask_gemm_mp.matrix import outputs, retile
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import noted
from dask_gemm_mp.runtime import callers, collection
from dask_gemm_mp.runtime.plugin import prepare_cluster
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile import Block, devices, maps


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator and its reflection."""
    return (
        lambda self, other: arithmetic(name, self, other),
        lambda self, other: arithmetic(name, other, self),
    )


class MixedArray(LikeDaskArray, DaskMethodsMixin):
    """A lazy matrix in which every tile has its own format.

    Make one with `asarray`, `from_function`, `from_kernel`, `standard_normal`, `eye` or `load`.
    ``@``, ``+``, ``-``, ``*``, scaling by a number and slicing give a `MixedArray`. Scaling by a
    vector, NumPy's functions and the methods that it borrows from `to_dask` give a dask array.

    Examples
    --------
    >>> A = mp.asarray(np.arange(16.0).reshape(4, 4), chunks=2, precision="50D:50S")
    >>> A
    MixedArray<shape=(4, 4), dtype=float64, chunksize=(2, 2), precision=50D:50S>
    >>> (2 * A @ A.T)[:1, :2].compute()
    array([[28., 76.]])
    """

    __slots__ = ("_chunked", "_labels", "_matrix")
    ndim = 2

    def __init__(self, matrix: LazyMatrix, labels: Labels = UNLABELLED) -> None:
        if not isinstance(matrix, LazyMatrix):
            raise TypeError("make a MixedArray with asarray, from_function, from_kernel or load")
        self._matrix, self._labels = matrix.with_scales_applied(), labels
        self._chunked: da.Array | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedArray, (self._matrix, self._labels)

    @property
    def shape(self) -> tuple[int, int]:
        return self._matrix.shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def chunks(self) -> maps.Chunks:
        """The size of every tile along each axis, as in Dask."""
        return self._matrix.chunks

    @property
    def chunksize(self) -> tuple[int, int]:
        return max(self.chunks[0]), max(self.chunks[1])

    @property
    def numblocks(self) -> tuple[int, int]:
        """The number of tiles along each axis."""
        return len(self.chunks[0]), len(self.chunks[1])

    @property
    def dtype(self) -> np.dtype[Any]:
        """What `compute` and `to_dask` give: float64 or float32, whatever the map."""
        return self._matrix.dtype

    @property
    def precision(self) -> maps.PrecisionMap:
        """The format of every tile; of a tile held as factors, the widest that they have.

        If tasks choose how to hold the tiles, a lazy matrix gives the formats of dense ones.
        """
        table = self._matrix.known.table
        return maps.from_codes(table.codes, table.ranks)

    @property
    def tol(self) -> float | None:
        """The ``tol`` that chose the formats, or None if the user did.

        Operators and plain products add no more error than this, times the size of their terms.
        """
        return self._matrix.table.tol

    @property
    def nbytes(self) -> int:
        """The bytes of the stored entries and factors. Of a lazy matrix, it is an upper bound."""
        return int(self._matrix.known.table.bytes.sum())

    @property
    def ranks(self) -> NDArray[np.int64]:
        """For each tile, its rank if ``tol`` holds it as factors U·Vᵀ, and else -1.

        The ranks of a product show once it is persisted. This then waits for its tiles.
        """
        return self._matrix.known.table.ranks.copy()

    @property
    def T(self) -> MixedArray:
        """The transpose. A product reads it without a copy."""
        own = self._matrix
        return MixedArray(own if own.table.structure == "symmetric" else own.T, self._labels[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a lazy MixedArray has no truth value; compute it first")

    def __repr__(self) -> str:
        table = self._matrix.known_now.table
        ranks, formats = table.ranks, maps.describe(maps.from_codes(table.codes))
        held, factors = ranks[ranks >= 0], ""
        if held.size:
            factors = f", factored={held.size}/{ranks.size}, ranks={held.min()}..{held.max()}"
        return (
            f"MixedArray<shape={self.shape}, dtype={self.dtype}, chunksize={self.chunksize}, "
            f"precision={'' if table.exact else 'at most '}{formats}{factors}>"
        )

    def _repr_html_(self) -> str:
        from dask_gemm_mp.display import html

        matrix = self._matrix.known_now
        return html.array(matrix.table, self.dtype.name, len(matrix.graph.layers))

    def compute(self, **kwargs: Any) -> NDArray[Any]:
        """The matrix as a NumPy array. Tiles come as stored, and are put together here."""
        _check_client_can_hold(self)
        kwargs = {k: v for k, v in kwargs.items() if k not in ("traverse", "optimize_graph")}
        expr = self.expr
        finalize, arguments = expr.postcompute
        return finalize(collection.fetch(expr.hlg, expr.output_keys, **kwargs), *arguments)  # type: ignore[no-any-return]

    def persist(self, **kwargs: Any) -> MixedArray:
        """Compute the tiles and leave them on their owners. On a cluster it does not wait."""
        if callers.wants_dask_array():  # Dask's `assert_eq` goes on to read the computed chunks.
            return self.to_dask().persist(**kwargs)  # type: ignore[no-any-return]
        matrix = self._on_all_workers()
        if not matrix.workers.names and (workers := find_workers("auto")).names:
            matrix = matrix.on(workers)  # It was persisted before the cluster started.
        return persist(MixedArray(matrix, self._labels), **kwargs)[0]  # type: ignore[no-any-return]

    def _on_all_workers(self) -> LazyMatrix:
        """The matrix as it should run now. Later uses share that graph."""
        matrix = self._matrix.on_all_workers()
        if matrix is not self._matrix:
            self._matrix, self._chunked = matrix, None
        return matrix

    def to_dask(self) -> da.Array:
        """A dask array of `dtype` with a chunk for each tile."""
        prepare_cluster()
        # Dask reads some borrowed attributes once for each chunk, so the graph is built only once.
        if getattr(self, "_chunked", None) is None:
            self._chunked = noted(outputs.to_dask(self._on_all_workers()), self.tol)
        return copy.copy(self._chunked)  # type: ignore[return-value]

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

    def rechunk(self, chunks: Any = None, *args: Any, **options: Any) -> MixedArray:
        """The same values in other tiles. Where tiles merge, the wider format wins.

        With more arguments, which are those of Dask's ``rechunk``, Dask chooses the tiles.
        """
        # Dask's `sliding_window_view` adds the tiles of axes that do not exist yet.
        extra_axes = isinstance(chunks, tuple) and any(map(np.iterable, chunks[2:]))
        if args or options or extra_axes:
            chunks = self.to_dask().rechunk("auto" if chunks is None else chunks, *args, **options)
            chunks = chunks.chunks
        tiles = resolve_chunks(chunks, self.shape, previous=self.chunks)
        return MixedArray(retile.rechunk_matrix(self._matrix, tiles), self._labels)

    def __getitem__(self, index: Any) -> Any:
        """Ranges give a `MixedArray`; integers, lists and masks give a dask array."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if sum(part is Ellipsis for part in parts) == 1:
            at = next(n for n, part in enumerate(parts) if part is Ellipsis)
            parts[at : at + 1] = [slice(None)] * (3 - len(parts))
        ranges = len(parts) <= 2 and all(isinstance(part, slice) for part in parts)
        # Only Dask takes floats as bounds.
        if not ranges or any(isinstance(end, float) for s in parts for end in (s.start, s.stop)):
            return protocols.indexed(self.to_dask(), index)
        rows, cols = (*parts, slice(None), slice(None))[:2]
        labels = (x if x is None else x[s] for x, s in zip(self._labels, (rows, cols), strict=True))
        return MixedArray(retile.slice_matrix(self._matrix, (rows, cols)), tuple(labels))

    def _take_rows(self, order: list[int]) -> MixedArray:
        """The rows in another order. Tiles then mix their rows, so all get `dtype`'s format."""
        rows, columns = self._labels
        values = self.to_dask()[order].rechunk(self.chunks)
        matrix = to_matrix(values).with_table(largest_integer=self._matrix.table.largest_integer)
        return MixedArray(matrix, (rows and tuple(rows[n] for n in order), columns))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Assign as to a dask array. Every tile then has the format of `dtype`."""
        array = self.to_dask()
        array[protocols.as_dask(index)] = protocols.as_dask(value)
        self._matrix, self._chunked = to_matrix(array), None

    def copy(self) -> MixedArray:
        """The same tiles, in a matrix that assignments to this one leave alone."""
        return MixedArray(self._matrix, self._labels)

    def transpose(self, *axes: Any) -> MixedArray:
        """`T`, unless `axes` names the axes in their present order."""
        order = axes[0] if len(axes) == 1 else axes or None
        swapped = np.empty((0, 1)).transpose(order).shape == (1, 0)
        return self.T if swapped else self.copy()

    def dot(self, other: Any) -> Any:
        """``np.dot(self, other)``, which is ``self @ other`` for matrices and vectors."""
        return self.__array_function__(np.dot, (), (self, other), {})

    def mp_matmul(self, other: Any, *args: Any, **options: Any) -> Any:
        """``gemm(self, other, ...)``."""
        from dask_gemm_mp.array.matmul import gemm

        return gemm(self, other, *args, **options)

    def __matmul__(self, other: Any) -> Any:
        return self.mp_matmul(other)

    def __rmatmul__(self, other: Any) -> Any:
        return MixedArray.mp_matmul(other, self)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> MixedArray:
        return self

    def norm(self) -> da.Array:
        """The Frobenius norm, summed in float64."""
        return outputs.norm(self._on_all_workers())

    def diagonal(self) -> da.Array:
        """The main diagonal."""
        return outputs.diagonal(self._on_all_workers())

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
        """The sum of a diagonal, in float64 unless `dtype` is given."""
        main = (offset, axis1, axis2) == (0, 0, 1)
        entries = self.diagonal() if main else da.diagonal(self.to_dask(), offset, axis1, axis2)
        return entries.sum(dtype=np.float64 if dtype is None else dtype)

    def sum(self, axis: Any = None, dtype: Any = None, *args: Any, **options: Any) -> Any:
        """The sum along `axis`, or of all entries, in float64 unless `dtype` is given.

        Other arguments, such as ``keepdims``, are those of a dask array's ``sum``.
        """
        if dtype is not None or args or options:
            dtype = np.float64 if dtype is None else dtype
            return self.__getattr__("sum")(axis, dtype, *args, **options)
        axes = np.lib.array_utils.normalize_axis_tuple((0, 1) if axis is None else axis, 2)
        if not axes:
            return self.to_dask().astype(np.float64)
        sums = outputs.row_sums((self if 1 in axes else self.T)._on_all_workers())
        return sums.sum() if len(axes) == 2 else sums

    def matvec(self, x: ArrayLike) -> NDArray[Any]:
        """``self @ x`` for a NumPy vector or a few columns: at once, and summed in float64.

        Tiles stay where they are, so persist the matrix before calling this in a loop.

        Examples
        --------
        >>> mp.eye(3, chunks=2).matvec([1, 2, 3])
        array([1., 2., 3.])
        """
        x = align_for_product(self, x)
        values = np.asarray(x if isinstance(x, MixedArray) else devices.move(array_like(x), "cpu"))
        if values.ndim not in (1, 2) or len(values) != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {values.shape}")
        if may_overflow(self._matrix, values):
            return (self @ values).compute()  # type: ignore[no-any-return]
        columns = (values[:, None] if values.ndim == 1 else values).astype(np.float64)
        result = vectors.apply(self._on_all_workers(), columns)
        result = result.reshape(len(self), *values.shape[1:])
        return result.astype(np.result_type(self._matrix.working_dtype, values.dtype), copy=False)

    def rmatvec(self, x: ArrayLike) -> NDArray[Any]:
        """``self.T.matvec(x)``."""
        return self.T.matvec(x)

    matmat, rmatmat = matvec, rmatvec  # These are the names that SciPy gives them.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a MixedArray cannot become a NumPy array without a copy")
        if callers.asker(2) == "scipy.sparse._base:_spbase.__matmul__":
            return np.empty((), object)  # SciPy leaves to `__rmatmul__` only what is no array.
        return np.asarray(self.compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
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
        return getattr(ufunc, method)(*protocols.as_dask(inputs), **protocols.as_dask(kwargs))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.dot and len(args) == 2 and not kwargs:
            scalar = any(np.ndim(x) == 0 for x in args)
            return arithmetic("mul", *args) if scalar else MixedArray.mp_matmul(*args)
        if func in (np.shape, np.ndim):
            return getattr(self, func.__name__)
        return protocols.call(func, args, kwargs)

    @property
    def expr(self) -> Any:
        """What `dask.compute` and `dask.persist` run: the blocks, which keep their formats."""
        if callers.asker().startswith("xarray."):
            return None  # xarray would take the results of an expression for chunks.
        matrix = self._on_all_workers()
        keys = [matrix.keys[block] for block in matrix.layout.blocks()]
        finalize = _assemble, (self.shape, self.dtype, matrix.transposed)
        return collection.expression(matrix.graph, keys, finalize)

    def __dask_graph__(self) -> Any:
        # Query planning rules out chunks, but `distributed.wait` must still find the blocks.
        return self._matrix.graph if da.array_expr_enabled() else self.to_dask().dask

    def __dask_tokenize__(self) -> str:
        return self._matrix.token

    __dask_optimize__ = collection.optimize
    __dask_scheduler__ = staticmethod(threaded.get)

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._rebuild, ()

    def _rebuild(self, graph: Mapping[Key, Any], rename: Any = None) -> MixedArray:
        matrix = self._matrix
        if not rename and all(key in graph for key in matrix.keys.values()):
            return MixedArray(matrix.persisted(graph), self._labels)
        # xarray and `dask.graph_manipulation` go by `__dask_keys__`, so they hand back chunks.
        rebuild, arguments = self.to_dask().__dask_postpersist__()
        return MixedArray(to_matrix(rebuild(graph, *arguments, rename=rename)), self._labels)


def _check_client_can_hold(array: MixedArray) -> None:
    needed = array.size * array.dtype.itemsize
    if needed > MEMORY_LIMIT:
        raise MemoryError(
            f"this matrix would take {format_bytes(needed)} as a NumPy array, and this process "
            f"may use {format_bytes(MEMORY_LIMIT)}; leave it on the workers with persist(), write "
            "it with mp.save(), or compute a slice"
        )


def _assemble(blocks: list[Block], shape: tuple[int, int], dtype: Any, transposed: bool) -> Any:
    return assemble([block.T for block in blocks] if transposed else blocks, shape, dtype)
