"""Step 1 of a product: deal its operands out to the workers, and make a `Problem` of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.methods.sliced import may_pay
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.runtime.int8_rates import int8_rate
from dask_gemm_mp.runtime.workers import Workers, find_workers
from dask_gemm_mp.settings import count_setting, setting
from dask_gemm_mp.tile import devices, maps
from dask_gemm_mp.tile.formats import INT8
from dask_gemm_mp.tile.placement import Grid

#: Planning takes a few bytes for each tile product. This allows 1024 tiles along each axis.
MOST_TILE_PRODUCTS = 2**30

Operands = tuple[LazyMatrix, LazyMatrix, LazyMatrix | None]


def make_problem(workers: Workers, operands: Operands, options: ProductOptions) -> Problem:
    """Make the problem for operands whose tiles match, on the given workers."""
    a, b, c = operands
    counts = (*a.table.codes.shape, b.table.codes.shape[1])
    if math.prod(counts) > MOST_TILE_PRODUCTS:
        raise ValueError(
            f"these chunks make {' x '.join(map(str, counts))} tile products, and the limit is "
            f"{MOST_TILE_PRODUCTS:,}; use larger chunks"
        )
    a = a.on(workers, options.grid)
    b = b.on(workers, options.grid)
    if c is not None:
        c = c.on(workers, options.grid)
    elif a.token == b.token and a.table.is_symmetric:
        b = b.T  # As A·Aᵀ, the planner can see that the result is symmetric.
    precision = None
    if options.precision is not None:
        result_tiles = len(a.chunks[0]), len(b.chunks[1])
        precision = maps.resolve(options.precision, result_tiles, options.seed)
    may_slice = options.has_tolerance and may_pay(a.table.shape[0], *b.table.shape)
    return Problem(
        a,
        b,
        c,
        alpha=options.alpha,
        beta=options.beta,
        precision=precision,
        compute=options.compute,
        tol=options.tol,
        atol=options.atol,
        sender=options.conversion == "sender",
        grid=options.grid,
        machine=_describe_machine(workers, (a, b), may_slice or options.compute is INT8),
        block_size=workers.block_size,
        look_ahead=count_setting("look-ahead"),
        find_symmetry=bool(setting("find-symmetry")),
    )


def _describe_machine(workers: Workers, factors: Sequence[Matrix], wants_int8: bool) -> Machine:
    """Describe the workers. Their integer units are timed only for a product that may use them."""
    tables = [x.table for x in factors]
    holds_int8 = all(x.largest_integer is not None or (x.codes == INT8.code).any() for x in tables)
    if not (wants_int8 or holds_int8):
        return workers.machine
    return replace(workers.machine, device=workers.machine.device.with_int8(int8_rate(workers)))


def move_to(workers: Workers, problem: Problem) -> Problem:
    """Return the same problem on other workers."""
    moved = [None if x is None else x.on(workers, problem.grid) for x in operands_of(problem)]
    machine = _describe_machine(workers, problem.operands[:2], problem.compute is INT8)
    problem = replace(problem, machine=machine, block_size=workers.block_size)
    return problem.with_operands(*moved)


def workers_for(
    operands: Sequence[LazyMatrix | None], device: str, grid: Grid | None, pretend: bool = False
) -> Workers:
    """Find the live workers. Without a cluster, that is the GPU if an operand is on it."""
    workers = find_workers(device, grid, pretend=pretend)
    on_gpu = any(x is not None and x.workers.device == "gpu" for x in operands)
    if device == "auto" and not workers.names and on_gpu and devices.gpu_available():
        return find_workers("gpu", grid)
    return workers


def operands_of(problem: Problem) -> Sequence[LazyMatrix | None]:
    """Return A, B and C (if it is read) with their graphs, which the planner does not see."""
    return cast("Sequence[LazyMatrix | None]", problem.operands)


def as_stored(operands: Sequence[LazyMatrix | None]) -> dict[str, LazyMatrix]:
    """Give each matrix once, by the name that it shares with its transposed view."""
    return {x.name: x.T if x.transposed else x for x in operands if x is not None}


def substitute(
    operands: Sequence[LazyMatrix | None], by_name: Mapping[str, LazyMatrix]
) -> list[LazyMatrix | None]:
    """Replace operands by name, so that a matrix and its transpose stay one matrix."""
    replaced = list(operands)
    for side, old in enumerate(operands):
        if old is not None and old.name in by_name:
            new = by_name[old.name]
            replaced[side] = new if new.transposed == old.transposed else new.T
    return replaced
