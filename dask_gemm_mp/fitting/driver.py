"""Holding a matrix in as few bytes as ``tol`` allows: as zeros, in formats, or as factors.

One pass measures every option of every tile, and leaves the factors that it found on the workers.
The client then chooses out of one budget. No tile is compressed a second time, unless that pass
finds a symmetric matrix whose variables have very different units.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dask_gemm_mp.fitting import survey_tasks
from dask_gemm_mp.fitting.nugget import AIM, FINEST_TOL, Nugget
from dask_gemm_mp.fitting.survey import Job, run_surveys
from dask_gemm_mp.fitting.survey_tasks import Request
from dask_gemm_mp.matrix.convert import in_formats, merge_tiles, mirrored
from dask_gemm_mp.matrix.integer_formats import is_int8
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.matrix.storage_error import NuggetFacts, error_of
from dask_gemm_mp.matrix.unchanged import may_change, unchanged
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.placement import Layout
from dask_gemm_mp.tile.table import StorageError, TileTable, log2_total

#: Gives a matrix again, without ever making the tiles that are ZERO in the given codes.
MakeTiles = Callable[[Codes], LazyMatrix]

#: A task that must guess the matrix's norm takes at most this multiple of the norm that it sees.
_MOST_SPREAD = 4.0
#: The survey is made again if diagonal scaling leaves some tile less than 2 to this power of its
#: share of the error. Up to there, the factors that were found are fine enough.
_LEAST_SHARE = -4


@progress.stage("Choosing how to hold each tile")
def fit_to_tol(
    matrix: LazyMatrix,
    tol: float,
    make_tiles: MakeTiles | None = None,
    nugget: Nugget | None = None,
    log_sampled_norm: float = -math.inf,
) -> LazyMatrix:
    """Store `matrix` within `tol`. This blocks until its tiles have been measured.

    A symmetric matrix also meets `tol` when it is scaled to a unit diagonal, and only its upper
    triangle of tiles is compressed. With a `nugget`, the likelihood's error must pass too.
    Integers in int8 stay as they are, unless that would take more bytes.

    An estimate of the matrix's norm saves time, as tiles are then compressed no finer than needed.
    """
    given = matrix
    original = matrix.table
    asked_tol = tol
    error = error_of(matrix)
    sketch = matrix.sketch
    symmetric = original.structure == "symmetric"
    below = np.tril(np.full(original.codes.shape, symmetric), -1)
    if make_tiles is not None:
        layout = _join_blocks(matrix)
        needed = np.triu(original.codes) if symmetric else original.codes
        matrix = make_tiles(needed).remake_in(layout)

    # Measure every option of every tile.
    request = _make_request(matrix, tol, symmetric, nugget)
    request = request._replace(log_sampled_norm=log_sampled_norm)
    [survey] = run_surveys([Job(matrix, request, below)])
    scaling = survey.find_scaling()
    if nugget is not None:
        tol = nugget.tighten(tol, survey.log_norm, scaling)
    if scaling is not None and scaling.least_share < _LEAST_SHARE:
        request = request._replace(
            log_tol=math.log2(tol), log_norm=survey.log_norm, log_error_limit=math.inf
        )
        del survey  # Its factors are too coarse, and the new ones need their memory.
        [survey] = run_surveys([Job(matrix, request, below)], scaling)

    # Choose an option for each tile.
    fit = survey.fit(tol, scaling)
    holds_int8 = original.largest_integer is not None and is_int8(original.codes)
    if holds_int8 and fit.table.bytes.sum() >= original.bytes.sum():
        return given
    table = replace(fit.table, tol=max(tol, min(asked_tol, FINEST_TOL)))
    copied = fit.mirrored if symmetric else fit.mirrored & (table.ranks >= 0)

    # Build the result.
    at_hand = copied if table.factors is None else copied | survey.kept
    result = _convert_dense_tiles(
        matrix, make_tiles, table, at_hand, survey.fingerprints, asked_tol
    )
    result = add_factors(result, survey.float64_factors(fit), table, copied)
    # Symmetry survives only if the tiles below are copies, and zeros do not survive in factors.
    keeps_structure = np.array_equal(copied, below) if symmetric else table.factors is None
    if keeps_structure:
        result = replace(result, table=result.table.following(original))
    if table.factors is not None:
        # Factors are held, so holding the few dense tiles too frees the float64 factors.
        result = materialize(result, "fits")

    # Record what has been lost.
    if error is None:  # The values that were surveyed are the exact ones.
        error = StorageError()
        sketch = survey.exact_sketch(tol)
    error = error.plus(absolute=2.0 ** min(fit.log_error, 1023))
    result = result.with_table(error=error, named=False, largest_integer=None)
    facts = None if nugget is None else NuggetFacts(asked_tol, float(nugget.variances.min()))
    return replace(result, sketch=sketch, nugget=facts)


def _join_blocks(matrix: LazyMatrix) -> Layout:
    """Join blocks, as compressed ones are so small that tasks would cost more than their work."""
    layout = matrix.layout
    size = matrix.workers.block_size
    longest = size.largest or size.limit
    return replace(layout, rows=layout.rows.joined(2, longest), cols=layout.cols.joined(2, longest))


def _make_request(
    matrix: LazyMatrix, tol: float, symmetric: bool, nugget: Nugget | None
) -> Request:
    table = matrix.table
    spread = min(math.sqrt(min(table.codes.shape)) / 2, _MOST_SPREAD)
    return Request(
        log_tol=math.log2(tol),
        entries=max(math.prod(matrix.shape), 1),
        dtype=matrix.dtype,
        log_norm=None if table.norms is None else log2_total(table.norms),
        spread=max(spread, 1.0),
        log_error_limit=math.inf if nugget is None else math.log2(AIM) + math.log2(nugget.least),
        transposed=matrix.transposed,
        hashed=matrix.chunks[0] == matrix.chunks[1] and not symmetric,
        sketched=matrix.shape[0] == matrix.shape[1],
        symmetric=symmetric,
    )


def _convert_dense_tiles(
    matrix: LazyMatrix,
    make_tiles: MakeTiles | None,
    table: TileTable,
    at_hand: Mask,
    fingerprints: Floats,
    tol: float,
) -> LazyMatrix:
    """Give just the tiles that `table` holds densely and that are not `at_hand`, in their formats.

    Tiles that are made again must have the `fingerprints` that they had in the survey.
    """
    codes = np.where((table.ranks >= 0) | at_hand, np.uint8(ZERO.code), table.codes)
    if not np.array_equal(codes, table.codes):
        table = TileTable(table.chunks, codes)
    if make_tiles is not None:
        needed = np.where(codes == ZERO.code, codes, matrix.table.codes)
        matrix = make_tiles(needed).remake_in(matrix.layout)
    elif not may_change(matrix):
        return in_formats(matrix, table)
    return unchanged(matrix, fingerprints, tol, table)


def add_factors(
    dense: LazyMatrix, float64_factors: LazyMatrix, table: TileTable, copied: Mask
) -> LazyMatrix:
    """Build the matrix of `table` from its dense tiles and factors, and mirror those `copied`."""
    merged = dense
    if table.factors is not None:
        codes = np.where(copied, np.uint8(ZERO.code), table.codes)
        counts = np.where(copied[..., None], np.int32(0), table.factors)
        merge = survey_tasks.truncate_and_merge
        merged = merge_tiles(table, merge, codes, counts, dense, float64_factors)
    return mirrored(merged, table, copied)
