"""The part of a `MixedArray` that makes it a dask array.

It has two graphs. Dask's functions read *chunks*: a dense array of `dtype` for each tile, in a
graph that is built on first use. `compute` and `persist` run only the *blocks*, which keep their
formats.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import dask.array as da
import numpy as np
from dask.base import persist, tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from numpy.typing import NDArray

from dask_gemm_mp.array import dense_chunks
from dask_gemm_mp.array.inputs import to_matrix
from dask_gemm_mp.array.labels import UNLABELLED, Labels
from dask_gemm_mp.array.scales import (
    Scale,
    apply_scale,
    combine_sides,
    compute_scales,
    scaled_dtype,
)
from dask_gemm_mp.elementwise.driver import elementwise
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import note_tol
from dask_gemm_mp.runtime import collection
from dask_gemm_mp.runtime.plugin import prepare_cluster
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.maps import Chunks


def _refuse_output(self: object, value: object) -> NoReturn:
    """Dask's functions write to ``out=`` by replacing the graph of that array."""
    raise TypeError("out= cannot be a MixedArray; give it the result of to_dask()")


class BlockedArray(collection.ArraySubclass):
    """A dask array whose values are the tiles of a `LazyMatrix`, times any `scales`."""

    _labels = UNLABELLED

    def __new__(
        cls, matrix: LazyMatrix, labels: Labels = UNLABELLED, scales: Sequence[Scale] = ()
    ) -> Self:
        if not isinstance(matrix, LazyMatrix):
            raise TypeError("make a MixedArray with asarray, from_function, from_kernel or load")
        self = object.__new__(cls)
        self._labels = labels
        self._become(matrix.with_scales_applied(), tuple(scales))
        return self

    def _become(self, tiles: LazyMatrix, scales: tuple[Scale, ...]) -> None:
        self._tiles = tiles
        self._scales = scales
        self._chunked: da.Array | None = None
        self.__dict__.pop("_key_array", None)  # Dask keeps the keys of the chunks under this name.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tiles, self._labels, self._scales)

    @property
    def _matrix(self) -> LazyMatrix:
        """The values, as our own functions take them. Lazy scales are computed now."""
        if not self._scales:
            return self._tiles
        if all(isinstance(scale.by, float) for scale in self._scales):
            matrix = self._tiles
            for ufunc, number in self._scales:
                matrix = elementwise("mul" if ufunc is np.multiply else "truediv", matrix, number)
            return matrix
        if (sides := self._sides()) is None:
            return to_matrix(self.to_dask())
        return self._tiles.scaled(*sides, self.dtype, self.__dask_tokenize__())

    def _sides(self) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """Return the factors of the rows and of the columns, unless they are of extreme size."""
        self._scales = compute_scales(self._scales)
        return combine_sides(self._scales, self.shape)

    def _use_all_workers(self) -> None:
        """Plan a lazy product again if workers have joined. Later uses share that graph."""
        tiles = self._tiles.on_all_workers()
        if tiles is not self._tiles:
            self._become(tiles, self._scales)

    # Dask's functions know an array by these attributes.

    @property  # type: ignore[misc]
    def chunks(self) -> Chunks:
        """The size of every tile along each axis."""
        return self._tiles.chunks

    @property
    def dtype(self) -> np.dtype[Any]:
        """What `compute` and `to_dask` give: float64 or float32, whatever the map."""
        if not self._scales:
            return self._tiles.dtype
        return scaled_dtype(self._tiles.working_dtype, self._scales)

    # They cannot be assigned to, as Dask would do for ``out=``.
    name = property(lambda self: self._as_chunks().name, _refuse_output)
    _name = name
    dask = property(lambda self: self.__dask_graph__(), _refuse_output)
    _chunks = property(lambda self: self.chunks, _refuse_output)
    _meta = property(lambda self: np.empty((0, 0), self.dtype), _refuse_output)

    def __dask_graph__(self) -> Any:
        # Query planning rules out chunks, but `distributed.wait` must still find the blocks.
        if da.array_expr_enabled():
            return self._tiles.graph
        prepare_cluster()
        return self._as_chunks().dask

    def __dask_keys__(self) -> Any:
        return self._as_chunks().__dask_keys__()

    def __dask_tokenize__(self) -> str:
        token = self._tiles.token
        return tokenize(token, self._scales) if self._scales else token

    __dask_optimize__ = collection.optimize

    def _as_chunks(self) -> da.Array:
        if self._chunked is None:
            self._use_all_workers()
            chunked = dense_chunks.to_dask(self._tiles, self._scales)
            self._chunked = note_tol(chunked, self._tiles.table.tol)
        return self._chunked

    def to_dask(self) -> da.Array:
        """A plain dask array of `dtype`, with a chunk for each tile."""
        prepare_cluster()
        return copy.copy(self._as_chunks())

    to_dask_array = to_dask

    def compute_chunk_sizes(self) -> Self:
        """This array, whose chunk sizes are always known."""
        return self

    # The rest runs the blocks.

    @property
    def expr(self) -> Any:
        """What `dask.compute` and `dask.persist` run: the blocks, and any lazy scales."""
        if self._chunked is None or not self._tiles.workers.names:
            self._use_all_workers()
        return self._make_expression()

    def _make_expression(self) -> Any:
        tiles = self._tiles
        lazy = self._lazy_factors()
        graph = HighLevelGraph.merge(tiles.graph, *(x.dask for x in lazy)) if lazy else tiles.graph
        keys = [tiles.keys[block] for block in tiles.layout.blocks()]
        keys += map(_only_key, lazy)
        return collection.expression(graph, keys, self._finalizer(), self._check_client_can_hold)

    def _lazy_factors(self) -> list[da.Array]:
        """Return the dask array of each lazy scale, in one chunk."""
        return [scale.by.rechunk(-1) for scale in self._scales if scale.is_lazy]

    def _finalizer(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        tiles = self._tiles
        dtype = tiles.working_dtype if self._scales else tiles.dtype
        scales = [scale._replace(by=None) if scale.is_lazy else scale for scale in self._scales]
        return _assemble, (self.shape, dtype, tiles.transposed, scales)

    def compute(self, **kwargs: Any) -> NDArray[Any]:
        """The matrix as a NumPy array. Tiles come as stored, and are put together here."""
        self._check_client_can_hold()
        self._use_all_workers()
        kwargs.pop("traverse", None)
        kwargs.pop("optimize_graph", None)
        expr = self._make_expression()
        results = collection.fetch(expr.hlg, expr.output_keys, **kwargs)
        finalize, arguments = expr.postcompute
        return finalize(results, *arguments)  # type: ignore[no-any-return]

    def _check_client_can_hold(self) -> None:
        needed = self.size * self.dtype.itemsize
        if needed > MEMORY_LIMIT:
            raise MemoryError(
                f"this matrix would take {format_bytes(needed)} as a NumPy array, and this process "
                f"may use {format_bytes(MEMORY_LIMIT)}; leave it on the workers with persist(), "
                "write it with mp.save(), or compute a slice"
            )

    def persist(self, **kwargs: Any) -> Self:
        """Compute the tiles and leave them on their owners. On a cluster it does not wait."""
        self._use_all_workers()
        tiles = self._tiles
        if not tiles.workers.names and (workers := find_workers("auto")).names:
            tiles = tiles.on(workers)  # It was persisted before the cluster started.
        [result] = persist(type(self)(tiles, self._labels, self._scales), **kwargs)
        return result  # type: ignore[no-any-return]

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._rebuild, ()

    def _rebuild(self, graph: Mapping[Key, Any], *, rename: Any = None) -> Self:
        """Return this array on a graph that Dask has persisted, optimized or cloned."""
        tiles = self._tiles
        lazy = self._lazy_factors()
        needed = [*tiles.keys.values(), *map(_only_key, lazy)]
        if rename or not all(key in graph for key in needed):
            # xarray and `dask.graph_manipulation` go by `__dask_keys__`, so they hand back chunks.
            chunked = collection.rebuild(self._as_chunks(), graph, rename)
            return type(self)(to_matrix(chunked), self._labels)
        # The tiles and each lazy scale take only their own part, so that no key is in two layers.
        rebuilt = (collection.rebuild(x, _cull(graph, [_only_key(x)])) for x in lazy)
        scales = [s._replace(by=next(rebuilt)) if s.is_lazy else s for s in self._scales]
        of_tiles = _cull(graph, tiles.keys.values()) if lazy else graph
        return type(self)(tiles.with_graph(of_tiles), self._labels, scales)


def _cull(graph: Mapping[Key, Any], keys: Iterable[Key]) -> dict[Key, Any]:
    """Return the entries of `graph` that `keys` need."""
    return dict(HighLevelGraph.from_collections("whole", dict(graph)).cull(set(keys)))


def _only_key(x: da.Array) -> Key:
    return (x.name, *[0] * x.ndim)


def _assemble(
    results: Sequence[Any],
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    transposed: bool,
    scales: Sequence[Scale],
) -> Any:
    """Build the matrix from the results of `expr`: its blocks and then its lazy scales."""
    blocks = [x.T if transposed else x for x in results if isinstance(x, Block)]
    values = assemble(blocks, shape, dtype)
    computed = iter(results[len(blocks) :])
    with np.errstate(all="ignore"):
        for ufunc, by in scales:
            by = next(computed) if by is None else by
            values = apply_scale(values, ufunc, by)
    return values
