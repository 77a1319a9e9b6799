"""Holding a matrix in as few bytes as ``tol`` allows: as zeros, in formats, or as factors.

One pass measures every option of every tile, and leaves the factors that it found on the workers.
The client then chooses out of one budget. No tile is compressed a second time, unless that pass
finds a symmetric matrix whose variables have very different units.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.fitting import survey_tasks
from dask_gemm_mp.fitting.nugget import AIM, FINEST_TOL, Nugget
from dask_gemm_mp.fitting.survey import run_surveys
from dask_gemm_mp.fitting.survey_tasks import Request
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.convert import in_formats, merge_tiles, mirrored
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import held, may_change, unchanged
from dask_gemm_mp.matrix.storage_error import NuggetFacts, error_of
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.task import URGENT, listed
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.placement import Layout
from dask_gemm_mp.tile.table import StorageError, TileTable, log2_total

#: This many tiles are sampled to guess whether a matrix compresses.
_SAMPLES = 12
#: A block's norm is taken to be no less than the matrix's over this, when its tiles are compressed.
_MOST_SPREAD = 4.0
#: The survey is made again if the diagonal's units leave some tile less than 2 to this power of its
#: share of the error. Up to there, the factors that were found are fine enough.
_LEAST_SHARE = -4


@progress.stage("Choosing how to hold each tile")
def fit_to_tol(
    matrix: LazyMatrix,
    tol: float,
    only: Callable[[Codes], LazyMatrix] | None = None,
    nugget: Nugget | None = None,
) -> LazyMatrix:
    """`matrix` within `tol`, also in the units of its diagonal, or as `nugget` needs. This blocks.

    ``only(codes)`` is the same matrix without the tiles that are ZERO in `codes`, if it can spare
    making them. Of a symmetric matrix, only the upper triangle of tiles is compressed.
    """
    whole = matrix.table
    asked = tol
    error = error_of(matrix)
    sketch = matrix.sketch
    symmetric = whole.structure == "symmetric"
    below = np.tril(np.full(whole.codes.shape, symmetric), -1)
    if only is not None:
        layout = _in_few_blocks(matrix)
        matrix = only(np.triu(whole.codes) if symmetric else whole.codes).remake_in(layout)
    spread = min(math.sqrt(min(matrix.table.codes.shape)) / 2, _MOST_SPREAD)
    request = Request(
        *(math.log2(tol), max(math.prod(matrix.shape), 1), matrix.dtype),
        log_norm=None if matrix.table.norms is None else log2_total(matrix.table.norms),
        spread=max(spread, 1.0),
        log_most=math.log2(AIM) + math.log2(nugget.least) if nugget else math.inf,
        transposed=matrix.transposed,
        hashed=matrix.chunks[0] == matrix.chunks[1] and not symmetric,
        sketched=matrix.shape[0] == matrix.shape[1],
        symmetric=symmetric,
    )
    [found] = run_surveys([(matrix, request, below)])
    units = found.units()
    if nugget:
        tol = nugget.tightened(tol, found.log_norm, units)
    if units and units.least_share < _LEAST_SHARE:
        request = request._replace(log_tol=math.log2(tol), log_norm=found.log_norm)
        del found  # Its factors are too coarse, and the new ones need their memory.
        [found] = run_surveys([(matrix, request._replace(log_most=math.inf), below)], units)
    fit, fingerprints = found.fit(tol, units), found.fingerprints
    float64_factors, table = (
        found.float64_factors(fit),
        replace(fit.table, tol=max(tol, min(asked, FINEST_TOL))),
    )
    copied = fit.mirrored & (symmetric | (table.ranks >= 0))
    dense = np.where((table.ranks >= 0) | copied, np.uint8(ZERO.code), table.codes)
    plain = table if np.array_equal(dense, table.codes) else TileTable(table.chunks, dense)
    if only is not None or may_change(matrix):
        wanted = np.where(dense, matrix.table.codes, dense)
        source = matrix if only is None else only(wanted).remake_in(matrix.layout)
        result = unchanged(source, fingerprints, asked, plain)
    else:
        result = in_formats(matrix, plain)
    result = _with_factors(result, float64_factors, table, copied)
    # Zeros do not survive in factors, and symmetry only if the tiles below are copies.
    if np.array_equal(copied, below) if symmetric else table.factors is None:
        result = replace(result, table=result.table.following(whole))
    # Factors are held, so holding the few dense tiles too frees the float64 factors.
    result = held(result) if table.factors is not None and result.fits else result
    if error is None:  # The values that were surveyed are the exact ones.
        error = StorageError()
        sketch = found.exact_sketch(tol)
    result = result.with_table(error=error.plus(absolute=2.0 ** min(fit.log_error, 1023)))
    facts = None if nugget is None else NuggetFacts(asked, float(nugget.variances.min()))
    return replace(result, sketch=sketch, nugget=facts)


def _in_few_blocks(matrix: LazyMatrix) -> Layout:
    """Compressed blocks are so small that their tasks would cost more than their work."""
    layout, size = matrix.layout, matrix.workers.block_size
    rows, cols = (axis.joined(2, size.largest or size.limit) for axis in (layout.rows, layout.cols))
    return replace(layout, rows=rows, cols=cols)


def compressed(operands: Sequence[tuple[LazyMatrix, Floats]], tol: float) -> list[LazyMatrix]:
    """Operands with the tiles that compress within `tol` as factors, given log2 of their norms."""
    jobs, results = [], []
    for matrix, norms in operands:
        entries, dtype = math.prod(matrix.shape), np.dtype(np.float64)
        request = Request(math.log2(tol), entries, dtype, log2_total(norms), narrow=False)
        jobs.append((matrix, request, _copies(matrix, norms)))
    for (matrix, _), found in zip(operands, run_surveys(jobs), strict=True):
        float64_factors = found.float64_factors(fit := found.fit(tol))
        stays_dense, old = fit.table.ranks < 0, matrix.table
        if fit.table.factors is not None:
            # Factors that were not found again become dense.
            if not old.exact or (stays_dense & (old.ranks >= 0)).any():
                matrix = in_formats(matrix, TileTable(old.chunks, fit.table.codes * stays_dense))
            matrix = held(
                _with_factors(matrix, float64_factors, fit.table, fit.mirrored & ~stays_dense)
            )
        results.append(matrix)
    return results


def _copies(matrix: LazyMatrix, norms: Floats) -> Mask:
    """One of each two tiles that are, bit for bit, each other's transposes."""
    codes = matrix.table.codes
    if matrix.chunks[0] != matrix.chunks[1]:
        return np.zeros(codes.shape, bool)
    i, j = np.indices(codes.shape)
    # The triangles take turns, as some workers own more of each than others.
    copies: Mask = np.where(np.minimum(i, j) // 2 % 2, i < j, i > j)
    if matrix.table.is_symmetric:
        return copies
    equal = np.zeros(codes.shape, bool)
    if np.allclose(norms, norms.T, 0, 1e-12):
        parts = blockwise.map_blocks(matrix, "digest", survey_tasks.digests).values()
        digests = {index: digest for part in parts for index, digest in part.items()}
        for index, digest in digests.items():
            equal[index] = digests.get(index[::-1]) == digest
    return copies & equal & (codes == codes.T)  # type: ignore[no-any-return]


def seeming_to_compress(matrices: Sequence[LazyMatrix], tol: float) -> list[LazyMatrix]:
    """The matrices in which most of a few dense tiles, drawn at random, seem to have a low rank.

    Dask's overhead is most of the cost, so this takes one graph, with one task for each worker.
    """
    layer, samples = blockwise.new_layer(matrices[0]), defaultdict(list)
    for number, matrix in enumerate(matrices):
        table, layout = matrix.table, matrix.layout
        large = np.minimum.outer(*table.chunks) >= 2 * LEAST_FACTORED_SIDE
        candidates = np.argwhere(large & (table.codes != ZERO.code) & (table.ranks < 0))
        if 2 * len(candidates) < table.codes.size:
            continue
        for i, j in np.random.default_rng(0).permutation(candidates)[:_SAMPLES].tolist():
            region = Region(
                *(Span.of(sizes, [[t]])[0] for sizes, t in zip(table.chunks, (i, j), strict=True))
            )
            owner = int(layout.owners[layout.rows.group_of[i], layout.cols.group_of[j]])
            samples[owner].append((number, region, listed(matrix.covering(region, owner, layer))))
    refs = {}
    for owner, own in samples.items():
        _, regions, blocks = zip(*own, strict=True)
        call = survey_tasks.samples_are_low_rank, tol, regions, listed(blocks)
        refs[owner] = layer.add(layer.key("sample", owner), owner, *call, round=URGENT)
    votes = defaultdict(list)
    for owner, found in (blockwise.run(layer, refs) if refs else {}).items():
        for (number, _, _), is_low in zip(samples[owner], found, strict=True):
            votes[number].append(is_low)
    return [matrices[n] for n, own in sorted(votes.items()) if 2 * sum(own) >= len(own)]


def _with_factors(
    dense: LazyMatrix, float64_factors: LazyMatrix, table: TileTable, copied: Mask
) -> LazyMatrix:
    """The whole matrix of `table`, from one that has its dense tiles but for those `copied`."""
    if table.factors is not None:
        codes, counts = table.codes * ~copied, table.factors * ~copied[..., None]
        dense = merge_tiles(table, survey_tasks.with_factors, codes, counts, dense, float64_factors)
    return mirrored(dense, table, copied)
