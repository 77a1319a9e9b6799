"""Compressing the operands of a product under ``tol``, where that repays its cost."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.machine import CPU
from dask_gemm_mp.fitting.driver import compressed, seeming_to_compress
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.choice.budget import COMPRESSION_SHARE
from dask_gemm_mp.product.choice.error_model import Probed
from dask_gemm_mp.product.choice.for_tol import choose_for_tol, compression_tol
from dask_gemm_mp.product.operands import operands_of
from dask_gemm_mp.product.problem import A, B, C, Problem
from dask_gemm_mp.product.schedule.strategy import fits_in_core
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import log2_total

#: Where no product is skipped, those of a shorter side do not repay compression. In smaller
#: volumes, finding out alone would cost over 2%.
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
    worth = {x.name: x for x in seeming_to_compress([*stored.values()], tol)}
    jobs = {
        x.name: (worth[x.name], known.T if x.transposed else known)
        for x, known in zip(operands[:C], norms, strict=False)
        if x is not None and known is not None and x.name in worth
    }
    if not jobs or _dense_cost(problem, probed) <= _compression_cost(jobs.values(), tol):
        return problem, probed
    stored.update(zip(jobs, compressed([*jobs.values()], tol), strict=True))
    spent = 0.0
    for side in (A, B):
        x = operands[side]
        assert x is not None
        if (new := stored[x.name]).name != x.name:
            operands[side] = new = new.T if x.transposed else new
            norms[side], spent = new.table.norms, spent + COMPRESSION_SHARE / 2
    probed = replace(probed, norms=(norms[A], norms[B], norms[C]), spent=spent)
    return problem.with_operands(*operands), probed


def _dense_cost(problem: Problem, probed: Probed) -> float:
    """The time of the product as it is, in float64 multiplications.

    It may be far below the volume, as products are skipped, run in float32, or are mirrored.
    """
    choice = choose_for_tol(problem, probed)
    volumes = cubes.volumes(cubes.without_repeats(choice.methods), problem.facts, "")
    return float(CPU.costs @ volumes) / (2 if choice.symmetric else 1)


def _compression_cost(operands: Iterable[tuple[LazyMatrix, Floats]], tol: float) -> float:
    """The time to compress `operands` and to multiply their factors, in the same unit.

    The tiles that count are those above an even share of the error, and not their mirror images.
    """
    entries = 0.0
    for matrix, norms in operands:
        kept = norms > log2_total(norms) + math.log2(tol / math.sqrt(norms.size))
        mirrored = norms.shape == norms.T.shape and np.allclose(norms, norms.T, 0, 1e-12)
        entries += np.outer(*matrix.chunks)[kept].sum() / (2 if mirrored else 1)
    # As measured, an entry takes about 1000 multiplications, and the graphs about 10¹⁰.
    return entries * _LEAST_SIDE / 3 + _LEAST_VOLUME / 4
