"""Recipes, with which any task can make any tiles of a matrix, and the sources that have one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, TaskRef
from distributed import Future

from dask_gemm_mp.matrix.loading import KernelTiles, LazyBlock, SparseTiles, TileFunction, load
from dask_gemm_mp.runtime.collection import ChunkTasks
from dask_gemm_mp.runtime.task import listed
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.formats import ZERO, Codes, Format
from dask_gemm_mp.tile.maps import Chunks

#: A function and its arguments, which may hold references to other tasks.
Call = tuple[Any, ...]


@dataclass(frozen=True)
class Recipe:
    """How a single task can make the tiles of any region of a lazy matrix.

    That lets a matrix be made on another grid, or anew for each use when it does not fit in memory.
    """

    #: Gives the call for a region. If its second argument, `standalone`, is true, the call repeats
    #: the tasks of a dask array's chunks where it can, so that those chunks are never held.
    call: Callable[[Region, bool], Call]
    graphs: tuple[HighLevelGraph, ...] = ()  #: The graphs that its calls refer to.
    size: int = 1  #: The number of recipes nested in it, itself included.
    #: For a function's values in their own format, gives the call that makes a `LazyBlock`.
    by_tile: Callable[[Region], Call] | None = None
    #: Whether it runs a user's code or reads files, and so may take any time.
    costly: bool = False


class SparseEntries:
    """A copy of the entries of a SciPy sparse matrix, sorted into tiles."""

    def __init__(self, matrix: Any, chunks: Chunks) -> None:
        coo = scipy.sparse.coo_array(matrix)
        rows, cols = ([0, *itertools.accumulate(axis)] for axis in chunks)
        i = np.searchsorted(rows[1:], coo.row, "right")
        j = np.searchsorted(cols[1:], coo.col, "right")
        tile = i * len(chunks[1]) + j
        order = np.argsort(tile, kind="stable")
        numbers, starts = np.unique(tile[order], return_index=True)
        values, row, col = coo.data[order], coo.row[order], coo.col[order]
        #: Whether each tile has an entry.
        self.filled = np.zeros((len(chunks[0]), len(chunks[1])), bool)
        self.filled.flat[numbers] = True
        self._entries: dict[tuple[int, ...], tuple[Any, Any, Any]] = {}
        runs = itertools.pairwise([*starts.tolist(), len(order)])
        for number, (start, stop) in zip(numbers.tolist(), runs, strict=True):
            r, c = divmod(number, len(chunks[1]))
            key = SparseTiles.key(slice(*rows[r : r + 2]), slice(*cols[c : c + 2]))
            self._entries[key] = values[start:stop], row[start:stop], col[start:stop]

    def within(self, region: Region) -> SparseTiles:
        filled = np.argwhere(region.select(self.filled)).tolist()
        keys = (SparseTiles.key(*region.placed((r, c))) for r, c in filled)
        return SparseTiles({key: self._entries[key] for key in keys})


@dataclass(frozen=True)
class Source:
    """Where a matrix's values come from."""

    prefix: str  #: The name of the tasks that load it.
    token: str
    format: Format  #: A format that holds its values exactly.
    #: A function of a tile's rows and columns, a dask array, `SparseEntries`, or an array in
    #: this process.
    data: TileFunction | da.Array | SparseEntries | Any
    device: str = "auto"
    cheap: bool = False  #: Whether `data` is a function that is known to be quick.
    #: If its values are integers, a bound on their magnitude.
    largest_integer: int | None = None

    def exact_codes(self, shape: tuple[int, int]) -> Codes:
        """The map that keeps its values, for `shape` tiles."""
        codes = np.full(shape, self.format.code, np.uint8)
        if isinstance(self.data, SparseEntries):
            codes[~self.data.filled] = ZERO.code
        return codes

    def recipe(self, codes: Codes) -> Recipe:
        """How to load it in the formats `codes`. Tiles in the format ZERO are never read."""
        data, fmt = self.data, self.format
        if isinstance(data, SparseEntries):
            return Recipe(lambda r, _: (load, r, r.select(codes), fmt, data.within(r)))
        if callable(data):

            def arguments(r: Region) -> Call:
                own = data.within(r) if isinstance(data, KernelTiles) else data
                return r, r.select(codes), fmt, own

            exact = np.isin(codes, (ZERO.code, fmt.code)).all()
            by_tile = (lambda r: (LazyBlock, *arguments(r))) if exact else None
            return Recipe(
                lambda r, _: (load, *arguments(r)), by_tile=by_tile, costly=not self.cheap
            )
        chunks = ChunkTasks(data) if isinstance(data, da.Array) else None

        def call(region: Region, standalone: bool) -> Call:
            def tile(at: tuple[int, int], index: tuple[int, int]) -> Any:
                if chunks is None:
                    return data[region.placed(at)]
                return chunks.standalone(index) if standalone else TaskRef((data.name, *index))

            tiles = (tile(at, index) if codes[index] != ZERO.code else None for at, index in region)
            return load, region, region.select(codes), fmt, listed(tiles)

        if chunks is None:
            return Recipe(call)
        return Recipe(call, (data.dask,), costly=not _is_in_memory(data))


def _is_in_memory(array: da.Array) -> bool:
    """Whether the chunks of `array` are persisted, or are parts of a NumPy array."""
    first = array.dask.get((array.name, 0, 0)) if len(array.dask.layers) == 1 else None
    return isinstance(first, Future | DataNode | np.ndarray)
