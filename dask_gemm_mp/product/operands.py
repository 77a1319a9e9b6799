"""Step 1 of a product: its operands, dealt out to the workers, and its options make a `Problem`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.runtime.workers import Workers, find_workers
from dask_gemm_mp.settings import count_setting, setting
from dask_gemm_mp.tile import devices, maps
from dask_gemm_mp.tile.placement import Grid

#: Planning takes a few bytes for each. This is 1024 tiles along each of the three axes.
MOST_TILE_PRODUCTS = 2**30

Operands = tuple[LazyMatrix, LazyMatrix, LazyMatrix | None]


def make_problem(workers: Workers, operands: Operands, options: ProductOptions) -> Problem:
    """The problem for operands whose tiles match, on the given workers."""
    counts = *operands[0].table.codes.shape, operands[1].table.codes.shape[1]
    if math.prod(counts) > MOST_TILE_PRODUCTS:
        raise ValueError(
            f"these chunks make {' x '.join(map(str, counts))} tile products, and the limit is "
            f"{MOST_TILE_PRODUCTS:,}; use larger chunks"
        )
    a, b = (x.on(workers, options.grid) for x in operands[:2])
    if operands[2] is None and a.token == b.token and a.table.is_symmetric:
        b = b.T  # In this form the planner knows that the result is symmetric.
    c = None if operands[2] is None else operands[2].on(workers, options.grid)
    shape, precision = (len(a.chunks[0]), len(b.chunks[1])), options.precision
    return Problem(
        a,
        b,
        c,
        alpha=options.alpha,
        beta=options.beta,
        precision=None if precision is None else maps.resolve(precision, shape, options.seed),
        compute=options.compute,
        tol=options.tol,
        atol=options.atol,
        sender=options.conversion == "sender",
        grid=options.grid,
        machine=workers.machine,
        block_size=workers.block_size,
        look_ahead=count_setting("look-ahead"),
        find_symmetry=bool(setting("find-symmetry")),
    )


def moved_to(workers: Workers, problem: Problem) -> Problem:
    """The same problem on other workers."""
    moved = [None if x is None else x.on(workers, problem.grid) for x in operands_of(problem)]
    problem = replace(problem, machine=workers.machine, block_size=workers.block_size)
    return problem.with_operands(*moved)


def workers_for(
    operands: Sequence[LazyMatrix | None], device: str, grid: Grid | None, pretend: bool = False
) -> Workers:
    """The live workers; without a cluster, the GPU if an operand is on it."""
    workers = find_workers(device, grid, pretend=pretend)
    on_gpu = any(x is not None and x.workers.device == "gpu" for x in operands)
    if device == "auto" and not workers.names and on_gpu and devices.gpu_available():
        return find_workers("gpu", grid)
    return workers


def operands_of(problem: Problem) -> Sequence[LazyMatrix | None]:
    """A, B and, if it is read, C. The planner sees them only as `Matrix`."""
    return cast("Sequence[LazyMatrix | None]", problem.operands)
