"""Expanding factors to dense tiles, where a GPU then multiplies them faster.

A product of factors takes few flops, but several launches for each pair of tiles. A GPU multiplies
two dense tiles of 1024 in about the time of those launches alone.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.methods import FACTORS
from dask_gemm_mp.matrix.convert import in_formats
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.operands import as_stored, operands_of, substitute
from dask_gemm_mp.product.problem import C, Problem
from dask_gemm_mp.tile.formats import ZERO, exact_format
from dask_gemm_mp.tile.table import TileTable


def with_expanded_operands(problem: Problem) -> Problem:
    """Give A and B dense tiles, if the product runs on GPUs that hold those, and is faster so.

    Factors stay if the caller named a format to compute in, as that does not apply to them.
    """
    has_factors = problem.facts.ranks is not None
    if problem.machine.device.kind != "gpu" or not has_factors or problem.compute is not None:
        return problem
    operands = operands_of(problem)[:C]
    stored = as_stored(operands)
    tables = {name: _make_dense_table(x) for name, x in stored.items()}
    nbytes = sum(int(table.bytes.sum()) for table in tables.values())
    nbytes += problem.dtype.itemsize * problem.a.table.shape[0] * problem.b.table.shape[1]
    if not (problem.machine.holds(nbytes) and _is_faster_dense(problem)):
        return problem
    expanded = {
        name: in_formats(x, tables[name])
        for name, x in stored.items()
        if x.table.factors is not None
    }
    a, b = substitute(operands, expanded)
    return problem.with_operands(a, b, None)


def _make_dense_table(matrix: LazyMatrix) -> TileTable:
    table = matrix.table
    codes = np.where(table.ranks >= 0, np.uint8(exact_format(matrix.dtype).code), table.widest)
    return replace(table, codes=codes, factors=None).with_widest(codes)


def _is_faster_dense(problem: Problem) -> bool:
    """Compare the seconds of both ways, in float64. Symmetry would halve them both."""
    facts = problem.facts
    a, b = (codes != ZERO.code for codes in facts.codes)
    rows, inner, cols = (sizes.astype(float) for sizes in facts.sizes)
    dense_flops = 2 * (rows @ a * inner) @ (b @ cols)
    tiles = math.prod(problem.result_shape)
    expanding = FACTORS.count_calls(0, tiles, compresses=False)
    # A product with a zero tile is skipped either way.
    running = float(a.sum(0) @ b.sum(1))
    products = min(running, FACTORS.count_products(facts))
    factored = FACTORS.count_calls(products, tiles, compresses=problem.is_probed)
    return bool(dense_flops / problem.machine.device.peak + expanding.seconds < factored.seconds)
