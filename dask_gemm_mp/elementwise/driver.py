"""Operations that give a matrix of tiles: loading, changing formats, and elementwise tasks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.backend import probes
from dask_gemm_mp.elementwise import tasks
from dask_gemm_mp.lowrank import sums
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.convert import in_formats
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.materialize import held
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.storage_error import of_sum
from dask_gemm_mp.product.choice.budget import LARGEST_TOL
from dask_gemm_mp.product.choice.remembered import widened_map
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import E5M2, FLOAT32, WIDER, ZERO, exact_format
from dask_gemm_mp.tile.table import (
    Summand,
    TileTable,
    diagonal_entries,
    log2_times,
    log2_total,
    smallest_tol,
    tol_of_sum,
)


def without_empty_tiles(matrix: LazyMatrix, given: Any) -> LazyMatrix:
    """`matrix`, which was made from `given`, with zero tiles where it holds only zeros."""
    if matrix.table.structure == "diagonal":
        empty = diagonal_entries(matrix.chunks) == 0
    elif isinstance(given, np.ndarray):
        rows, cols = (np.cumsum(axis[:-1], dtype=int) for axis in matrix.chunks)
        empty = np.array(
            [[not t.any() for t in np.hsplit(x, cols)] for x in np.vsplit(given, rows)]
        )
    else:
        return matrix
    codes = np.where(empty, np.uint8(ZERO.code), matrix.table.codes)
    return in_formats(matrix, replace(matrix.table, codes=codes)) if empty.any() else matrix


def elementwise(name: str, left: LazyMatrix | float, right: LazyMatrix | float) -> LazyMatrix:
    """The operator `name` on two matrices with the same tiles, or on one and a scalar."""
    if isinstance(left, float) or isinstance(right, float):
        return _scale(name, left, right)
    if name == "mul":
        return _elementwise(name, left, right, smallest_tol(left.table, right.table))
    return _add(name, left, right)


def _scale(name: str, left: LazyMatrix | float, right: LazyMatrix | float) -> LazyMatrix:
    """A matrix times a scalar, or divided by one."""
    number, matrix = sorted((left, right), key=lambda x: isinstance(x, LazyMatrix))
    assert isinstance(number, float)
    assert isinstance(matrix, LazyMatrix)
    tol = matrix.table.tol
    result = _elementwise(name, left, right, tol)
    if not 0 < abs(number) < math.inf:
        return result.meaning(None)
    factor = number if name == "mul" else 1 / number
    table = replace(result.table, log_size=log2_times(matrix.table.log_norm, factor))
    meant = matrix.meant and matrix.meant.times(factor, tol or 0.0)
    return replace(result, table=table, meant=meant)


def _add(name: str, left: LazyMatrix, right: LazyMatrix) -> LazyMatrix:
    """A sum or a difference, in which each term's ``tol`` counts by the term's norm."""
    exact = [x for x in (left, right) if x.table.tol is None]
    if len(exact) == 1 and _is_sparse(exact[0].table):
        # The sum can stay as compact as the other term, which is worth a pass to find the norms.
        (left, first_term), (right, second_term) = _measure(left), _measure(right)
    else:
        first_term, second_term = _summand(left), _summand(right)
    tol = tol_of_sum([first_term, second_term])
    result = _elementwise(name, left, right, tol)
    meant = of_sum(left, 1.0 if name == "add" else -1.0, right, tol or 0.0)
    first, second = left.table.log_norm, right.table.log_norm
    if first is not None and second is not None:
        table = replace(result.table, log_size=float(np.logaddexp2(first, second)))
    elif any(_is_dense(x.table) for x in exact) and _is_full_width(result):
        table = replace(result.table, tol=None)
    else:
        table = result.table
    return replace(result, table=table, meant=meant)


def _is_sparse(table: TileTable) -> bool:
    """Whether some of its tiles are zero, but not all."""
    zero = table.codes == ZERO.code
    return bool(zero.any() and not zero.all())


def _is_dense(table: TileTable) -> bool:
    return bool((table.codes != ZERO.code).all()) and not table.may_have_factors


def _is_full_width(matrix: LazyMatrix) -> bool:
    """Whether all tiles are in its dtype, so that no ``tol`` need protect later work."""
    return bool((matrix.table.codes == exact_format(matrix.dtype).code).all())


def _summand(matrix: LazyMatrix) -> Summand:
    return Summand(matrix.table.tol, matrix.table.log_norm, matrix.dtype)


def _measure(matrix: LazyMatrix) -> tuple[LazyMatrix, Summand]:
    """`matrix` with its norm, if that is finite, and how it counts in a sum. This may block.

    An exact diagonal counts as if all of its entries were the median one. A few very noisy points
    would otherwise keep the whole Cholesky factor of the sum from being compressed.
    """
    if matrix.table.log_norm is not None or matrix.table.norms is not None:
        return matrix, _summand(matrix)
    if matrix.fits:
        matrix = held(matrix)
    norms = blockwise.per_tile(matrix, blockwise.map_blocks(matrix, "norms", probes.tile_norms))
    if np.isnan(norms).any():
        return matrix, _summand(matrix)
    matrix = replace(matrix, table=replace(matrix.table, log_size=log2_total(norms)))
    summand = _summand(matrix)
    off_diagonal = norms[diagonal_entries(matrix.chunks) == 0]
    if summand.tol is None and norms.max() > -np.inf and (off_diagonal == -np.inf).all():
        parts = list(blockwise.map_blocks(matrix, "diagonal", tasks.nonzero_diagonal).values())
        if all(part is not None for part in parts):
            entries = np.concatenate(parts)
            log_norm = math.log2(np.median(entries)) + math.log2(len(entries)) / 2
            summand = summand._replace(log_norm=log_norm)
    return matrix, summand


def _elementwise(
    name: str, left: LazyMatrix | float, right: LazyMatrix | float, tol: float | None
) -> LazyMatrix:
    matrices = [x for x in (left, right) if isinstance(x, LazyMatrix)]
    codes = WIDER[matrices[0].table.codes, matrices[-1].table.codes]
    scalar = next((x for x in (left, right) if isinstance(x, float)), None)
    if scalar is not None and (not math.isfinite(scalar) or (name == "truediv" and not scalar)):
        codes = np.where(codes == ZERO.code, np.uint8(FLOAT32.code), codes)  # Zeros become NaN.
        if tol is not None:
            codes = WIDER[codes, E5M2.code]  # float8_e4m3fn has no inf.
    elif scalar is not None and abs(math.frexp(scalar)[0]) == 0.5:
        power = (math.frexp(scalar)[1] - 1) * (-1 if name == "truediv" else 1)
        if tol is None or _stays_in_range(matrices[0], power):
            return _shifted(name, matrices[0], power, scalar < 0)
    if tol is None:
        full_width = exact_format(dtype_for(codes, *(x.dtype for x in matrices)))
        rounded, _ = _rounded_tiles(name, matrices)
        codes = np.where(rounded, np.uint8(full_width.code), codes)
    # Blocks that already exist stay where they are; lazy ones can be made anywhere.
    anchor = min(matrices, key=lambda x: x.has_recipe)
    scales = scalar is not None and math.isfinite(scalar) and (scalar != 0 or name == "mul")
    factors = _kept_factors(name, matrices, scales and scalar != 0)
    sources = [x.table for x in matrices]
    exact = all(x.exact for x in sources)
    table = TileTable(anchor.chunks, codes, tol=tol, factors=factors, exact=exact)
    summed = sums.candidates(*sources) if name in ("add", "sub") else None
    if tol is not None:
        rounded, bounds = _rounded_tiles(name, matrices)
        own = tol if summed is None else sums.DENSE_SHARE * min(tol, LARGEST_TOL)
        table = replace(table, codes=widened_map(table, rounded & (table.ranks < 0), own, bounds))
    if any(x.table.ceilings is not None for x in matrices):
        widest = WIDER[matrices[0].table.widest, matrices[-1].table.widest]
        table = replace(table, ceilings=WIDER[table.codes, widest])
    if scales or name in ("add", "sub"):
        table = table.following(*sources)
    elif all(x.is_symmetric for x in sources):  # Zeros may meet NaN or inf, but symmetry stays.
        table = table.following(replace(sources[0], structure="symmetric"))
    codes, dtype = table.codes, dtype_for(table.codes, *(x.dtype for x in matrices))
    blueprint = Blueprint(table, dtype, anchor.layout, anchor.workers)
    if summed is not None:
        return sums.added(blueprint, name, matrices, summed)
    token = name, [x if isinstance(x, float) else x.token for x in (left, right)]

    def head(region: Region) -> Call:
        own = region.select(codes), region.select(table.bytes)
        return tasks.elementwise, region, *own, dtype, name

    return blueprint.derive(name, token, [left, right], head)


def _kept_factors(name: str, matrices: list[LazyMatrix], scales: bool) -> Any:
    """The factors that survive an operator: all if it `scales`, and those added to a zero tile."""
    if scales or name not in ("add", "sub"):
        return matrices[0].table.factors if scales else None
    pairs = zip(matrices, matrices[::-1], strict=True)
    kept = sum(
        x.table.factors * (other.table.codes == ZERO.code)[..., None]
        for x, other in pairs
        if x.table.factors is not None
    )
    return kept if np.any(kept) else None


def _rounded_tiles(name: str, matrices: list[LazyMatrix]) -> tuple[Mask, Floats | None]:
    """The tiles that an operator rounds, and log2 of bounds on their norms if known."""
    first, last = matrices[0].table, matrices[-1].table
    present = first.codes != ZERO.code, last.codes != ZERO.code
    bounds = None
    if first.norms is not None and last.norms is not None and (name != "mul" or len(matrices) == 1):
        with np.errstate(invalid="ignore"):
            bounds = np.logaddexp2(first.norms, last.norms)
    return present[0] & present[1], bounds


def _stays_in_range(matrix: LazyMatrix, power: int) -> bool:
    """Whether a matrix times 2**power is sure to fit its dtype as well as the matrix does."""
    norms = matrix.table.norms
    if not power or norms is None:
        return not power
    sizes = np.abs(norms[np.isfinite(norms)] + power)
    return bool((sizes < np.finfo(matrix.dtype).maxexp // 2).all())


def _shifted(name: str, matrix: LazyMatrix, power: int, negate: bool) -> LazyMatrix:
    norms = matrix.table.norms
    if norms is not None:
        norms = norms + power if _stays_in_range(matrix, power) else None
    table = replace(matrix.table, norms=norms)
    dtype = matrix.dtype
    return Blueprint(table, matrix.dtype, matrix.layout, matrix.workers).derive(
        name, (matrix.token, power, negate), [matrix],
        lambda region: (tasks.shift, region, power, negate, dtype),
    )  # fmt: skip
