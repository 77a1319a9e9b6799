"""The tables and graphs of sums, differences, entrywise products and scalings.

Without a remembered ``tol``, only the result's dtype rounds. With one, tiles are as narrow as it
allows. Either way, a tile that is added to a zero tile or scaled by ±2**k keeps its format.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend import probes
from dask_gemm_mp.elementwise import tasks
from dask_gemm_mp.lowrank import sums
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.convert import in_formats, in_working_formats
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.storage_error import ExactSketch, error_of, error_of_product, error_of_sum
from dask_gemm_mp.product.choice.budget import LARGEST_TOL
from dask_gemm_mp.product.choice.remembered import widened_map
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import (
    E5M2,
    FLOAT16,
    FLOAT32,
    INT8,
    NEGATED,
    WIDER,
    ZERO,
    Codes,
    exact_format,
)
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
        row_cuts, col_cuts = (np.cumsum(axis[:-1], dtype=int) for axis in matrix.chunks)
        bands = np.vsplit(given, row_cuts)
        empty = np.array([[not tile.any() for tile in np.hsplit(x, col_cuts)] for x in bands])
    else:
        return matrix
    if not empty.any():
        return matrix
    codes = np.where(empty, np.uint8(ZERO.code), matrix.table.codes)
    return in_formats(matrix, replace(matrix.table, codes=codes))


def elementwise(name: str, left: LazyMatrix | float, right: LazyMatrix | float) -> LazyMatrix:
    """The operator `name` on two matrices with the same tiles, or on one and a scalar.

    `name` is "add", "sub", "mul" or "truediv". A scalar only multiplies, or is the divisor.
    """
    if isinstance(left, float):
        assert isinstance(right, LazyMatrix)
        return _scale(name, right, left)
    if isinstance(right, float):
        return _scale(name, left, right)
    if name == "mul":
        return _multiply(left, right)
    return _add(name, left, right)


# Scaling


def _scale(name: str, matrix: LazyMatrix, scalar: float) -> LazyMatrix:
    """`matrix` times `scalar`, or divided by it."""
    tol = matrix.table.tol
    power = _power_of_two(name, scalar)
    # A tol bounds the error of factors and of narrow tiles only inside the dtype's range.
    is_shift = power is not None and (tol is None or _stays_in_range(matrix, power))
    if power is not None and is_shift:
        result = _shift(name, in_working_formats(matrix), power, negate=scalar < 0)
    else:
        result = _build(name, [matrix, scalar], _table_of_scaling(name, matrix, scalar))
    if not 0 < abs(scalar) < math.inf:
        return result

    factor = scalar if name == "mul" else 1 / scalar
    error = error_of(matrix)
    if error is not None:
        error = error.times(factor)
        if tol is not None and not is_shift:
            error = error.plus(relative=tol)
    result = result.with_table(log_size=log2_times(matrix.table.log_norm, factor), error=error)
    return replace(result, sketch=None if matrix.sketch is None else matrix.sketch.times(factor))


def _power_of_two(name: str, scalar: float) -> int | None:
    """k if the operator multiplies by ±2**k, and otherwise None."""
    fraction, exponent = math.frexp(scalar)
    if abs(fraction) != 0.5:
        return None
    return exponent - 1 if name == "mul" else 1 - exponent


def _stays_in_range(matrix: LazyMatrix, power: int) -> bool:
    """Whether a matrix times 2**power is sure to fit its dtype as well as the matrix does."""
    if power == 0:
        return True
    norms = matrix.table.norms
    if norms is None:
        return False
    shifted = norms[np.isfinite(norms)] + power
    return bool((np.abs(shifted) < np.finfo(matrix.dtype).maxexp // 2).all())


def _shift(name: str, matrix: LazyMatrix, power: int, negate: bool) -> LazyMatrix:
    """`matrix` times ±2**power, in the formats that it has. Negated int8 is float16."""
    norms = matrix.table.norms
    if norms is not None:
        norms = norms + power if _stays_in_range(matrix, power) else None
    dtype = matrix.dtype

    def head(region: Region) -> Call:
        return tasks.shift, region, power, negate, dtype

    table = replace(matrix.table, norms=norms)
    if negate:
        table = replace(table, codes=NEGATED[table.codes]).with_widest(NEGATED[table.widest])
    blueprint = Blueprint(table, dtype, matrix.layout, matrix.workers)
    return blueprint.derive(name, (matrix.token, power, negate), [matrix], head)


def _table_of_scaling(name: str, matrix: LazyMatrix, scalar: float) -> TileTable:
    old = matrix.table
    codes = old.working_codes
    keeps_zeros = tasks.keeps_zeros(name, scalar)
    if not keeps_zeros:
        codes = np.where(codes == ZERO.code, np.uint8(FLOAT32.code), codes)  # Zeros become NaN.
        if old.tol is not None:
            codes = WIDER[codes, E5M2.code]  # float8_e4m3fn has no inf.
    factors = old.factors if keeps_zeros and scalar != 0 else None
    table = TileTable(old.chunks, codes, tol=old.tol, factors=factors, exact=old.exact)
    table = _widen(table, [matrix], old.tol, _bounds_on_norms(old, old))
    return table.following(old) if keeps_zeros else _keep_only_symmetry(table, [old])


# Entrywise products


def _multiply(left: LazyMatrix, right: LazyMatrix) -> LazyMatrix:
    """The entrywise product. A zero tile times another is not zero, as that may hold NaN."""
    a = left.table
    b = right.table
    tol = smallest_tol(a, b)
    codes = WIDER[a.working_codes, b.working_codes]
    table = TileTable(a.chunks, codes, tol=tol, exact=a.exact and b.exact)
    table = _widen(table, [left, right], tol, log_bounds=None)
    table = _keep_only_symmetry(table, [a, b])
    table = replace(table, error=error_of_product(left, right, tol))
    return _build("mul", [left, right], table)


# Sums


class _Term(NamedTuple):
    """A term of a sum, with what has been measured of it."""

    matrix: LazyMatrix
    summand: Summand  #: How it counts towards the sum's ``tol``.
    diagonal: Floats | None = None  #: Its diagonal, if it was found to have no other entries.


def _add(name: str, left: LazyMatrix, right: LazyMatrix) -> LazyMatrix:
    """A sum or a difference, in which each term's ``tol`` counts by the term's norm."""
    exact = [x.table for x in (left, right) if x.table.tol is None]
    if len(exact) == 1 and _is_sparse(exact[0]):
        # The sum can stay as compact as the other term, which is worth a pass to find the norms.
        first, second = _measure(left), _measure(right)
    else:
        first, second = _as_term(left), _as_term(right)
    left, right = first.matrix, second.matrix
    tol = tol_of_sum([first.summand, second.summand])
    result = _build_sum(name, left, right, tol)

    log_norms = [x.table.log_norm for x in (left, right) if x.table.log_norm is not None]
    if len(log_norms) == 2:
        result = result.with_table(log_size=float(np.logaddexp2.reduce(log_norms)))
    elif any(map(_is_dense, exact)) and _is_full_width(result):
        result = result.with_table(tol=None)
    result = result.with_table(error=error_of_sum(left, right, tol))
    return replace(result, sketch=_sketch_of_sum(first, 1.0 if name == "add" else -1.0, second))


def _build_sum(name: str, left: LazyMatrix, right: LazyMatrix, tol: float | None) -> LazyMatrix:
    a = left.table
    b = right.table
    second = NEGATED[b.working_codes] if name == "sub" else b.working_codes
    table = TileTable(
        a.chunks,
        WIDER[a.working_codes, second],
        tol=tol,
        factors=_factors_added_to_zeros(a, b),
        exact=a.exact and b.exact,
    )
    recompressed = sums.candidates(a, b)
    dense_tol = tol
    if tol is not None and recompressed is not None:
        dense_tol = sums.DENSE_SHARE * min(tol, LARGEST_TOL)
    table = _widen(table, [left, right], dense_tol, _bounds_on_norms(a, b)).following(a, b)
    if recompressed is None:
        return _build(name, [left, right], table)
    blueprint = _place(table, [left, right])
    return sums.add(blueprint, name, [left, right], recompressed, tasks.elementwise)


def _factors_added_to_zeros(a: TileTable, b: TileTable) -> NDArray[np.int32] | None:
    """`TileTable.factors` for the factored tiles of either term that meet a zero tile."""
    kept = [
        np.where((other.codes == ZERO.code)[..., None], own.factors, 0)
        for own, other in ((a, b), (b, a))
        if own.factors is not None
    ]
    factors: NDArray[np.int32] = np.sum(kept, axis=0, dtype=np.int32)
    return factors if factors.any() else None


def _is_sparse(table: TileTable) -> bool:
    """Whether some of its tiles are zero, but not all."""
    zero = table.codes == ZERO.code
    return bool(zero.any() and not zero.all())


def _is_dense(table: TileTable) -> bool:
    return bool((table.codes != ZERO.code).all()) and not table.may_have_factors


def _is_full_width(matrix: LazyMatrix) -> bool:
    """Whether all tiles are in its dtype, so that no ``tol`` need protect later work."""
    return bool((matrix.table.codes == exact_format(matrix.dtype).code).all())


def _as_term(matrix: LazyMatrix) -> _Term:
    return _Term(matrix, Summand(matrix.table.tol, matrix.table.log_norm, matrix.dtype))


def _measure(matrix: LazyMatrix) -> _Term:
    """`matrix` as a term whose norm is known, if that is finite. This may block.

    An exact diagonal counts as if all of its entries were the median one. A few very noisy points
    would otherwise keep the whole Cholesky factor of the sum from being compressed.
    """
    if matrix.table.log_norm is not None or matrix.table.norms is not None:
        return _as_term(matrix)
    matrix = materialize(matrix, "fits")
    norms = blockwise.per_tile(matrix, blockwise.map_blocks(matrix, "norms", probes.tile_norms))
    if np.isnan(norms).any():
        return _as_term(matrix)
    term = _as_term(matrix.with_table(log_size=log2_total(norms)))

    nonzero = norms > -np.inf
    off_diagonal = diagonal_entries(matrix.chunks) == 0
    if matrix.table.tol is not None or not nonzero.any() or nonzero[off_diagonal].any():
        return term
    diagonal = _read_diagonal(matrix)
    if diagonal is None:
        return term
    entries = np.abs(diagonal[diagonal != 0])
    log_norm = math.log2(np.median(entries)) + math.log2(len(entries)) / 2
    return _Term(term.matrix, term.summand._replace(log_norm=log_norm), diagonal)


def _read_diagonal(matrix: LazyMatrix) -> Floats | None:
    """The main diagonal, or None if `matrix` has other entries too. This blocks."""
    diagonal = np.zeros(min(matrix.shape))
    for parts in blockwise.map_blocks(matrix, "diagonal", tasks.read_diagonal).values():
        if parts is None:
            return None
        for start, values in parts.items():
            diagonal[start : start + len(values)] = values
    return diagonal


def _sketch_of_sum(first: _Term, sign: float, second: _Term) -> ExactSketch | None:
    """The sketch of first + sign·second, if each has one or is an exact diagonal matrix."""
    left = first.matrix.sketch
    right = second.matrix.sketch
    if left is not None and right is not None:
        return left.add(right.times(sign))
    if left is not None and (diagonal := _exact_diagonal(second)) is not None:
        return left.add_diagonal(sign * diagonal)
    if right is not None and (diagonal := _exact_diagonal(first)) is not None:
        return right.times(sign).add_diagonal(diagonal)
    return None


def _exact_diagonal(term: _Term) -> Floats | None:
    """The diagonal of a term that has no other entries and has lost nothing. This may block."""
    if error_of(term.matrix) is not None:
        return None
    if term.diagonal is not None:
        return term.diagonal
    # A term such as ``np.diag(v)`` may have no zero tiles, but it is cheap to look at.
    recipe = term.matrix.recipe
    is_cheap = recipe is not None and term.matrix.made_alone and not recipe.costly
    if is_cheap or term.matrix.table.structure == "diagonal":
        return _read_diagonal(term.matrix)
    return None


# What all operators share


def _bounds_on_norms(a: TileTable, b: TileTable) -> Floats | None:
    """log2 of the sum of the norms of each two tiles, if those are known."""
    if a.norms is None or b.norms is None:
        return None
    with np.errstate(invalid="ignore"):
        bounds: Floats = np.logaddexp2(a.norms, b.norms)
    return bounds


def _widen(
    table: TileTable, matrices: list[LazyMatrix], tol: float | None, log_bounds: Floats | None
) -> TileTable:
    """`table` with formats in which rounding the result stays within `tol`, or within its dtype.

    `log_bounds` are log2 of bounds on the norms of the result's tiles, up to a common factor.
    """
    first = matrices[0].table
    last = matrices[-1].table
    rounded: Mask = (first.codes != ZERO.code) & (last.codes != ZERO.code)
    if tol is None:
        full_width = exact_format(_dtype_of(table.codes, matrices))
        codes = np.where(rounded, np.uint8(full_width.code), table.codes)
    else:
        # int8 has no bound on the relative error of an entry, so results are never rounded to it.
        in_int8 = rounded & (table.codes == INT8.code)
        table = replace(table, codes=np.where(in_int8, np.uint8(FLOAT16.code), table.codes))
        codes = widened_map(table, rounded & (table.ranks < 0), tol, log_bounds)
    table = replace(table, codes=codes)
    if not first.may_be_wider and not last.may_be_wider:
        return table
    return table.with_widest(WIDER[codes, WIDER[first.widest, last.widest]])


def _keep_only_symmetry(table: TileTable, sources: list[TileTable]) -> TileTable:
    """`table` with the structure that is left when zeros may meet NaN or inf."""
    if not all(source.is_symmetric for source in sources):
        return table
    return table.following(replace(sources[0], structure="symmetric"))


def _dtype_of(codes: Codes, matrices: list[LazyMatrix]) -> np.dtype[Any]:
    return dtype_for(codes, *(x.dtype for x in matrices))


def _place(table: TileTable, matrices: list[LazyMatrix]) -> Blueprint:
    """Where to make the result. Blocks that exist stay in place; a recipe can run anywhere."""
    anchor = min(matrices, key=lambda x: x.has_recipe)
    return Blueprint(table, _dtype_of(table.codes, matrices), anchor.layout, anchor.workers)


def _build(name: str, operands: list[LazyMatrix | float], table: TileTable) -> LazyMatrix:
    """The matrix of `table`, with one `tasks.elementwise` for each block."""
    blueprint = _place(table, [x for x in operands if isinstance(x, LazyMatrix)])
    dtype = blueprint.dtype

    def head(region: Region) -> Call:
        codes = region.select(table.codes)
        max_bytes = region.select(table.bytes)
        return tasks.elementwise, region, codes, max_bytes, dtype, name

    token = name, [x if isinstance(x, float) else x.token for x in operands]
    return blueprint.derive(name, token, operands, head)
