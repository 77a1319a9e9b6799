"""The tasks that measure K and the error of its factor, where K = H + Hᵀ."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import RESULT_SEED, tile_norms, vectors
from dask_gemm_mp.tile import Block, Span
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats, move


def measure_block(half: Block) -> tuple[Floats, dict[int, Floats]]:
    """The norms and the diagonal of K that a block of H stands for.

    Each tile gets log2 of the norm of that part of K and its mirror image together. The diagonal
    comes in a piece for each tile row.
    """
    # A tile and its mirror image have √2 times the norm of one.
    norms = tile_norms(half) + 0.5
    diagonals = {}
    for at, (i, j) in half.region:
        if i == j:
            own = np.array(move(half.dense_tile(at).values().diagonal(), "cpu"))
            # ‖H + Hᵀ‖² = 2‖H‖² + 2‖diag H‖², as H is triangular.
            norms[at] = np.logaddexp2(2 * norms[at], 2 * log2_norm(own[None]) + 1) / 2
            diagonals[i] = 2 * own
    return norms, diagonals


def make_probes(span: Span, units: Floats) -> Floats:
    """The random vectors Ω, with their rows divided by `units`."""
    return vectors(span, RESULT_SEED) / units[:, None]


def compare(
    factored: Floats, exact: Floats, log_scale: float, accepted: float
) -> tuple[float, Floats]:
    """The norm of the residual ``factored - exact`` over ``2**log_scale``, and that residual.

    Profiles are told of the error only if it is at most `accepted`, as the factor is then kept.
    """
    residual = factored - exact
    error = float(np.exp2(log2_norm(residual) - log_scale))
    meter.reading().error = error if error <= accepted else None
    return error, residual
