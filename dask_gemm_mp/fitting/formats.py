"""The two ways to choose the formats of a matrix: by ``precision=``, or by ``tol``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dask_gemm_mp.backend.integers import LARGEST_EXACT
from dask_gemm_mp.fitting.driver import fit_to_tol
from dask_gemm_mp.matrix.convert import in_formats
from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8, is_int8
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import FLOAT64, Codes
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.table import TileTable


def from_source(
    source: Source, chunks: Chunks, precision: object = None, tol: Any = None, seed: int = 0
) -> LazyMatrix:
    """Load `source` in the formats of `precision`, or in those that `tol` needs."""
    tol = check_tol(tol, precision=precision)
    shape = len(chunks[0]), len(chunks[1])
    workers = find_workers("auto")
    if source.device == "gpu" and not workers.names:
        workers = find_workers("gpu")
    layout = workers.layout(chunks)

    def load(table: TileTable) -> LazyMatrix:
        fmt = source.format if table.largest_integer is None else FLOAT64
        blueprint = Blueprint(table, dtype_for(table.codes, fmt.dtype), layout, workers)
        return blueprint.from_recipe(source.prefix, source.token, source.recipe(table))

    exact = source.exact_table(chunks)
    if precision is not None:
        return load(_make_named_table(exact, maps.resolve(precision, shape, seed)))
    if tol is None:
        return load(exact)

    def make_tiles(codes: Codes) -> LazyMatrix:
        return load(replace(exact, codes=codes))

    return fit_to_tol(load(exact), tol, make_tiles)


def change_formats(
    matrix: LazyMatrix, precision: object = None, tol: Any = None, seed: int = 0
) -> LazyMatrix:
    """Convert `matrix` to the formats of `precision`, or to those that `tol` needs."""
    tol = check_tol(tol, precision=precision)
    if tol is not None:
        return fit_to_tol(materialize(matrix, "fits"), tol)
    table = _make_named_table(matrix.table, maps.resolve(precision, matrix.table.codes.shape, seed))
    result = in_formats(matrix, table.following(matrix.table))
    return result.with_table(named=table.named, largest_integer=table.largest_integer)


def _make_named_table(old: TileTable, codes: Codes) -> TileTable:
    """Make the table of the matrix of `old` in the formats `codes`, which the user named.

    Integers stay integers in int8. If they fit it, they are held as if no format had been named.
    """
    largest = old.largest_integer
    if largest is None or not is_int8(codes):
        return TileTable(old.chunks, codes, named=True)
    if largest < LARGEST_INT8 or is_int8(old.codes):
        return TileTable(old.chunks, codes, named=old.named, largest_integer=largest)
    # Rounding goes no further than to the next power of two.
    rounded = min(1 << largest.bit_length(), LARGEST_EXACT)
    return TileTable(old.chunks, codes, named=True, largest_integer=rounded)
