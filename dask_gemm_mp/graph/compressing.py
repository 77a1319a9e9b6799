"""Compressing the operands of a product under ``tol``, where that repays its cost."""

from __future__ import annotations

from dataclasses import replace

from dask_gemm_mp.graph.fitting import compressed, seeming_to_compress
from dask_gemm_mp.graph.matrix import operands_of
from dask_gemm_mp.planning.machine import CPU
from dask_gemm_mp.planning.problem import A, B, C, Problem
from dask_gemm_mp.planning.strategy import fits_in_core
from dask_gemm_mp.tolerance.budget import COMPRESSION_SHARE
from dask_gemm_mp.tolerance.choose import compression_tol
from dask_gemm_mp.tolerance.error_model import Probed

#: Compressing an entry takes about as long as a thousand multiplications at BLAS's rate, and each
#: entry of A takes part in n of those. In smaller volumes, finding out alone would cost over 2%.
_LEAST_SIDE, _LEAST_VOLUME = 3000, 3500**3
#: At finer tolerances ranks are too high to gain, and float64's rounding hides them.
_FINEST_TOL = 1e-13


def with_compressed_operands(problem: Problem, probed: Probed) -> tuple[Problem, Probed]:
    """Hold the dense tiles of A and B as factors, if the product is large enough to repay that."""
    m, k, n = (int(sizes.sum()) for sizes in problem.sizes)
    large = min(m, n) >= _LEAST_SIDE and m * k * n >= _LEAST_VOLUME
    # Compression runs on the host, where it takes longer than a GPU's whole product.
    if not (large and problem.machine.device is CPU and fits_in_core(problem)):
        return problem, probed
    if (tol := compression_tol(problem, probed)) < _FINEST_TOL:
        return problem, probed
    operands, norms = list(operands_of(problem)), list(probed.norms)
    stored = {x.name: x.T if x.transposed else x for x in operands[:C] if x is not None}
    worth = {x.name for x in seeming_to_compress([*stored.values()], tol)}
    spent = 0.0
    for side in (A, B):
        x, known = operands[side], norms[side]
        assert x is not None
        assert known is not None
        if x.name in worth:
            worth.remove(x.name)
            stored[x.name] = compressed(stored[x.name], known.T if x.transposed else known, tol)
        if (new := stored[x.name]).name != x.name:
            operands[side] = new = new.T if x.transposed else new
            norms[side], spent = new.table.norms, spent + COMPRESSION_SHARE / 2
    probed = replace(probed, norms=(norms[A], norms[B], norms[C]), spent=spent)
    return problem.with_operands(*operands), probed
