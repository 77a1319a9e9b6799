"""The two ways to choose the formats of a matrix: by ``precision=``, or by ``tol``."""

from __future__ import annotations

from typing import Any

from dask_gemm_mp.fitting.driver import fit_to_tol
from dask_gemm_mp.matrix.convert import in_formats
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile import maps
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
        blueprint = Blueprint(table, dtype_for(table.codes, source.format.dtype), layout, workers)
        return blueprint.from_recipe(source.prefix, source.token, source.recipe(table.codes))

    if precision is not None:
        codes = maps.resolve(precision, shape, seed)
        return load(TileTable(chunks, codes, named=True))
    exact = load(TileTable(chunks, source.exact_codes(shape)))
    if tol is None:
        return exact.with_table(largest_integer=source.largest_integer)
    return fit_to_tol(exact, tol, make_tiles=lambda codes: load(TileTable(chunks, codes)))


def change_formats(
    matrix: LazyMatrix, precision: object = None, tol: Any = None, seed: int = 0
) -> LazyMatrix:
    """Convert `matrix` to the formats of `precision`, or to those that `tol` needs."""
    tol = check_tol(tol, precision=precision)
    if tol is not None:
        result = fit_to_tol(materialize(matrix, "fits"), tol)
        return result.with_table(named=False, largest_integer=None)
    codes = maps.resolve(precision, matrix.table.codes.shape, seed)
    result = in_formats(matrix, TileTable(matrix.chunks, codes).following(matrix.table))
    return result.with_table(named=True, largest_integer=None)
