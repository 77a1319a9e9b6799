"""Measuring ‖K‖ and ‖LLᵀ − K‖, the second by products with a few random vectors Ω, the probes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dask_gemm_mp.cholesky import audit_tasks
from dask_gemm_mp.cholesky.stuck_workers import wait_unless_stuck
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling, find_diagonal_scaling
from dask_gemm_mp.matrix import blockwise, matvec
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.tile import Span
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import log2_total


class Sizes(NamedTuple):
    """The sizes of K against which a factor's error is measured."""

    log_norm: float  #: log2 of the norm of K's finite tiles.
    scaling: DiagonalScaling | None  #: What gives K a unit diagonal, if anything does.


class Audit(NamedTuple):
    """What the probes found in a factor. They were first divided by U = diag(units)."""

    error: float  #: The error relative to K, or to K scaled by those units.
    units: Floats  #: There is one for all rows, or one for each.
    residual: Floats  #: (LLᵀ − K)·U⁻¹·Ω.


def measure_sizes(half: LazyMatrix) -> Sizes:
    """The sizes of K = H + Hᵀ."""
    by_block = blockwise.map_blocks(
        half, "cholesky_norms", audit_tasks.measure_block, watch=wait_unless_stuck
    )
    block_norms = {}
    diagonals = {}
    for block, (own_norms, own_diagonals) in by_block.items():
        block_norms[block] = own_norms
        diagonals.update(own_diagonals)
    norms = blockwise.per_tile(half, block_norms)
    diagonal = np.concatenate([diagonals[k] for k in sorted(diagonals)])
    return Sizes(log2_total(norms), find_diagonal_scaling(diagonal, half.chunks, norms))


def probe_error(half: LazyMatrix, lower: LazyMatrix, log_norm: float, accepted: float) -> Audit:
    """‖(LLᵀ − K)·Ω‖ / ‖K‖, given log2 of ‖K‖. Profiles show it if it is at most `accepted`."""
    if log_norm == -np.inf:
        return Audit(0.0, np.ones(1), np.empty((0, 0)))
    shift = round(log_norm / 2)  # Dividing Ω by about √‖K‖ keeps both products in range.
    units = np.array([2.0**shift])
    return _probe(half, lower, units, log_scale=log_norm - shift, accepted=accepted)


def probe_error_in_units(half: LazyMatrix, lower: LazyMatrix, scaling: DiagonalScaling) -> Audit:
    """‖U⁻¹·(LLᵀ − K)·U⁻¹·Ω‖ / ‖U⁻¹·K·U⁻¹‖, where U² is the diagonal of K."""
    units = np.sqrt(scaling.diagonal)
    residual = _probe(half, lower, units, log_scale=0, accepted=-1).residual
    log_error = log2_norm(residual / units[:, None]) - scaling.log_norm
    return Audit(2.0**log_error, units, residual)


def _probe(
    half: LazyMatrix, lower: LazyMatrix, units: Floats, log_scale: float, accepted: float
) -> Audit:
    """Compute the residual on the workers. Its norm over ``2**log_scale`` is the error."""
    layer = blockwise.new_layer(lower)
    tiles = lower.chunks[0]
    [whole] = Span.of(tiles, [range(len(tiles))])
    # X = U⁻¹·Ω.
    x = layer.add(layer.key("cholesky_probes"), None, audit_tasks.make_probes, whole, units)
    # L·(Lᵀ·X).
    factored = matvec.add_sum([lower], matvec.add_sum([lower.T], x, layer), layer)
    # K·X = H·X + Hᵀ·X.
    exact = matvec.add_sum([half, half.T], x, layer)
    # L·Lᵀ·X − K·X.
    key = layer.key("cholesky_audit")
    compared = layer.add(key, None, audit_tasks.compare, factored, exact, log_scale, accepted)
    error, residual = blockwise.run(layer, {0: compared}, wait_unless_stuck)[0]
    return Audit(error, units, residual)
