"""Recipes, with which any task can make any tiles of a matrix, and the sources that have one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, TaskRef
from distributed import Future

from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8, KnownIntegers, Range, format_for_bound
from dask_gemm_mp.matrix.loading import (
    Integers,
    KernelTiles,
    LazyBlock,
    SparseTiles,
    TileFunction,
    load,
)
from dask_gemm_mp.runtime.collection import ChunkTasks
from dask_gemm_mp.runtime.task import make_task_list
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.formats import INT8, ZERO, Codes, Format
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import TileTable

#: A function and its arguments, which may hold references to other tasks.
Call = tuple[Any, ...]


@dataclass(frozen=True)
class Recipe:
    """How a single task can make the tiles of any region of a lazy matrix.

    That lets a matrix be made on another grid, or anew for each use when it does not fit in memory.
    """

    #: ``call(region, standalone)`` gives the call for a region. With `standalone`, that repeats
    #: the tasks of a dask array's chunks where it can, so that those chunks are never held.
    call: Callable[[Region, bool], Call]
    graphs: tuple[HighLevelGraph, ...] = ()  #: The graphs that its calls refer to.
    size: int = 1  #: The number of recipes nested in it, itself included.
    #: If the tiles are a function's values in their own format, this gives the call that makes a
    #: `LazyBlock` of a region.
    by_tile: Callable[[Region], Call] | None = None
    #: Whether it runs a user's code or reads files, and so may take any time.
    costly: bool = False


class SparseEntries:
    """A copy of the entries of a SciPy sparse matrix, sorted into tiles."""

    def __init__(self, matrix: Any, chunks: Chunks) -> None:
        coo = scipy.sparse.coo_array(matrix)
        if coo.dtype.kind in "iu" and not getattr(matrix, "has_canonical_format", False):
            # The sums of repeated entries decide which format a tile needs.
            coo = coo.copy()
            coo.sum_duplicates()
        row_edges = [0, *itertools.accumulate(chunks[0])]
        col_edges = [0, *itertools.accumulate(chunks[1])]
        tiles_per_row = len(chunks[1])

        # Number the tiles in row-major order, and sort the entries by their tile's number.
        tile_rows = np.searchsorted(row_edges[1:], coo.row, "right")
        tile_cols = np.searchsorted(col_edges[1:], coo.col, "right")
        tile_of_entry = tile_rows * tiles_per_row + tile_cols
        order = np.argsort(tile_of_entry, kind="stable")
        numbers, starts = np.unique(tile_of_entry[order], return_index=True)
        values = coo.data[order]
        rows = coo.row[order]
        cols = coo.col[order]

        #: Whether each tile has an entry.
        self.filled = np.zeros((len(chunks[0]), tiles_per_row), bool)
        self.filled.flat[numbers] = True
        self._entries: dict[tuple[int, ...], tuple[Any, Any, Any]] = {}
        runs = itertools.pairwise([*starts.tolist(), len(order)])
        for number, (start, stop) in zip(numbers.tolist(), runs, strict=True):
            i, j = divmod(number, tiles_per_row)
            key = SparseTiles.key(slice(*row_edges[i : i + 2]), slice(*col_edges[j : j + 2]))
            self._entries[key] = values[start:stop], rows[start:stop], cols[start:stop]

    def measure_integers(self, wide: Format) -> KnownIntegers:
        """Give int8 to the tiles that fit it, and `wide` to the others that have an entry."""
        # The entries are in the row-major order of their tiles, as a mask takes them.
        ranges = [Range.of(values) for values, _, _ in self._entries.values()]
        codes = np.full(self.filled.shape, ZERO.code, np.uint8)
        codes[self.filled] = [(INT8 if own.fits_int8 else wide).code for own in ranges]
        return KnownIntegers(codes, max((own.largest for own in ranges), default=0))

    def within(self, region: Region) -> SparseTiles:
        """Return a tile function that holds only the entries of `region`."""
        filled = np.argwhere(region.select(self.filled)).tolist()
        keys = (SparseTiles.key(*region.placed((i, j))) for i, j in filled)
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
    #: If the client has seen those integers, the format that holds each tile of them.
    integer_codes: Codes | None = None

    def exact_table(self, chunks: Chunks) -> TileTable:
        """Return the table that keeps its values."""
        largest = self.largest_integer
        if self.integer_codes is not None:
            return TileTable(chunks, self.integer_codes, largest_integer=largest)
        fmt = self.format if largest is None else format_for_bound(largest)
        codes = np.full((len(chunks[0]), len(chunks[1])), fmt.code, np.uint8)
        if isinstance(self.data, SparseEntries):
            codes[~self.data.filled] = ZERO.code
        narrows = largest is not None and fmt is not INT8
        return TileTable(chunks, codes, may_be_narrower=narrows, largest_integer=largest)

    def recipe(self, table: TileTable) -> Recipe:
        """Make the recipe that loads it as `table` says. ZERO tiles are never read."""
        integers = None
        if table.largest_integer is not None and not table.named:
            largest = table.largest_integer
            if self.integer_codes is not None:
                largest = max(largest, LARGEST_INT8)  # Tasks need not measure int8 again.
            integers = Integers(largest, table.may_be_narrower)
        loading = _Loading(table.codes, self.format, integers)
        if isinstance(self.data, SparseEntries):
            return _make_sparse_recipe(self.data, loading)
        if callable(self.data):
            return _make_function_recipe(self.data, loading, costly=not self.cheap)
        return _make_array_recipe(self.data, loading)


class _Loading(NamedTuple):
    """The fields of a `LazyBlock` that all regions share, with the whole matrix's `codes`."""

    codes: Codes
    format: Format
    integers: Integers | None

    def arguments(self, region: Region, source: Any) -> tuple[Any, ...]:
        return region, region.select(self.codes), self.format, source, self.integers


def _make_sparse_recipe(entries: SparseEntries, loading: _Loading) -> Recipe:
    def call(region: Region, standalone: bool) -> Call:
        return load, *loading.arguments(region, entries.within(region))

    return Recipe(call)


def _make_function_recipe(function: TileFunction, loading: _Loading, *, costly: bool) -> Recipe:
    def restrict(region: Region) -> TileFunction:
        return function.within(region) if isinstance(function, KernelTiles) else function

    def call(region: Region, standalone: bool) -> Call:
        return load, *loading.arguments(region, restrict(region))

    def by_tile(region: Region) -> Call:
        return LazyBlock, *loading.arguments(region, restrict(region))

    keeps_format = np.isin(loading.codes, (ZERO.code, loading.format.code)).all()
    return Recipe(call, by_tile=by_tile if keeps_format else None, costly=costly)


def _make_array_recipe(array: Any, loading: _Loading) -> Recipe:
    """`array` is a dask array with a chunk for each tile, or an array in this process."""
    chunk_tasks = ChunkTasks(array) if isinstance(array, da.Array) else None

    def call(region: Region, standalone: bool) -> Call:
        def read_tile(position: Index, index: Index) -> Any:
            if loading.codes[index] == ZERO.code:
                return None
            if chunk_tasks is None:
                return array[region.placed(position)]
            return chunk_tasks.standalone(index) if standalone else TaskRef((array.name, *index))

        tiles = make_task_list(read_tile(position, index) for position, index in region)
        return load, *loading.arguments(region, tiles)

    if chunk_tasks is None:
        return Recipe(call)
    return Recipe(call, graphs=(array.dask,), costly=not _is_in_memory(array))


def _is_in_memory(array: da.Array) -> bool:
    """Whether the chunks of `array` are persisted, or are parts of a NumPy array."""
    if len(array.dask.layers) != 1:
        return False
    return isinstance(array.dask.get((array.name, 0, 0)), Future | DataNode | np.ndarray)
