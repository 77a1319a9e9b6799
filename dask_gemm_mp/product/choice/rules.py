"""The choice for a product without ``tol``: the rules of ``precision=`` and ``compute=``."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.methods import FORMAT_OF, IN_FORMAT, NAN_CHECK, SKIP, integers
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT8,
    WIDER,
    ZERO,
    Codes,
    Format,
    widest,
)
from dask_gemm_mp.tile.table import TileTable


def choose_by_rules(problem: Problem) -> Choice:
    """Derive the methods and the result's map from the caller's options and the operands."""
    result = _result_map(problem)
    methods, notes = _choose_methods(problem, result)
    methods = skip_zeros(problem, methods, result)
    symmetric = problem.symmetric and np.array_equal(result, result.T)
    return Choice(methods, result, symmetric, notes)


def _choose_methods(problem: Problem, result: Codes) -> tuple[Codes, tuple[str, ...]]:
    """Return a cube of methods, and a note for each format that the device lacks."""
    device = problem.machine.device
    a, b = problem.facts.largest_integers
    if a is not None and b is not None and problem.compute in (None, "operands", INT8):
        exact = integers.expected(a, b, dict(device.rates))
        # Beside a `precision`, wide integers are floats like any other.
        if exact.format is not FLOAT64 or problem.precision is None:
            return np.full((1, 1, 1), exact.code, np.uint8), ()
    wanted = _wanted_formats(problem, result)
    notes = tuple(
        f"{FORMATS[code]} products run in {FORMATS[device.runs_as[code]]} on {device.name}"
        for code in np.unique(wanted)
        if device.runs_as[code] != code
    )
    return IN_FORMAT[device.runs_as][wanted], notes


def has_named_map(problem: Problem) -> bool:
    """Whether the result takes a map that the user named, for the product or for C."""
    return problem.precision is not None or (_takes_map_of_c(problem) and not problem.is_probed)


def _takes_map_of_c(problem: Problem) -> bool:
    """Whether the result is stored as C is, which needs a map that the user named for C.

    C's dtype alone, or formats that ``tol`` chose for it, never make a result narrower.
    """
    return problem.c is not None and problem.c.table.named and not _remembers_tol(problem)


def _remembers_tol(problem: Problem) -> bool:
    return bool(problem.remembered_tol or (problem.c and problem.c.table.tol))


def _result_map(problem: Problem) -> Codes:
    """Return the format of each tile of the result."""
    if problem.precision is not None:
        return problem.precision
    # A tile is as wide as any in its row of A or its column of B, and at least float32.
    by_row = widest(problem.a.table.working_codes, 1)
    by_col = widest(problem.b.table.working_codes, 0)
    result: Codes = WIDER[WIDER[by_row[:, None], by_col], FLOAT32.code]
    if problem.c is not None:
        result = _combine_with_map_of_c(problem, result, problem.c.table.working_codes)
    if isinstance(problem.compute, Format):
        result = WIDER[result, problem.compute.code]
    return result


def _combine_with_map_of_c(problem: Problem, of_product: Codes, of_c: Codes) -> Codes:
    """Return the formats of AB + C, given those that AB alone would have."""
    dropped = of_c == ZERO.code
    result: Codes = WIDER[of_product, of_c]
    if not _remembers_tol(problem):
        # A tile that C dropped has no format to pass on, so it takes the widest that C has.
        result = np.where(dropped, WIDER[of_product, widest(of_c.ravel(), 0)], result)
    if _takes_map_of_c(problem):
        result = np.where(dropped, result, of_c)
    return result


def _wanted_formats(problem: Problem, result: Codes) -> Codes:
    """Return a cube of formats to multiply in, with length 1 along axes where it is constant."""
    compute = problem.compute
    if compute is None:
        adds_c = problem.c is not None and problem.remembered_tol is None
        compute = "output" if adds_c or problem.precision is not None else "operands"
    if isinstance(compute, Format):
        return np.full((1, 1, 1), compute.code, np.uint8)
    if compute == "output":
        return WIDER[result, FLOAT32.code][:, None, :]  # type: ignore[no-any-return]
    a = _shrink_if_uniform(_operand_formats(problem.a.table))
    b = _shrink_if_uniform(_operand_formats(problem.b.table))
    return WIDER[a[:, :, None], b[None]]


def _operand_formats(table: TileTable) -> Codes:
    """Return a format for each tile in which it can be multiplied with all of its digits.

    A tile that was merged from int8 tiles of different scales would lose some under one scale.
    """
    codes = table.working_codes
    return np.where(codes == INT8.code, table.widest, codes)


def _shrink_if_uniform(codes: Codes) -> Codes:
    return codes[:1, :1] if (codes == codes.flat[0]).all() else codes


def skip_zeros(problem: Problem, methods: Codes, result: Codes) -> Codes:
    """Return the full cube of `methods`, skipping the products that are known to add nothing."""
    skip = np.uint8(SKIP.code)
    if not problem.alpha:
        return np.broadcast_to(skip, problem.shape)
    zero_a, risky_a = _zero_and_risky(problem.a.table)
    zero_b, risky_b = _zero_and_risky(problem.b.table)
    if zero_a.any() or zero_b.any():
        # Zero times NaN or inf is NaN, so a tile that may hold one is still looked at.
        instead = np.where(risky_a[:, :, None] | risky_b, np.uint8(NAN_CHECK.code), skip)
        methods = np.where(zero_a[:, :, None] | zero_b, instead, methods)
    # A product is also skipped if the result drops its tile, or if one of its sizes is 0.
    rows, inner, cols = problem.sizes
    for needless in (
        (result == ZERO.code)[:, None, :],
        (rows == 0)[:, None, None],
        (inner == 0)[:, None],
        cols == 0,
    ):
        if needless.any():
            methods = np.where(needless, skip, methods)
    return np.broadcast_to(methods, problem.shape)


def drop_unreached_tiles(problem: Problem, choice: Choice) -> Choice:
    """Return a choice with a zero tile wherever nothing is added, unless the caller named a map."""
    if problem.precision is not None:
        return choice
    reached = _reached_tiles(problem, without_repeats(choice.methods) != SKIP.code)
    if choice.symmetric:
        reached = reached | reached.T
    return replace(choice, result=np.where(reached, choice.result, np.uint8(ZERO.code)))


def is_exact(problem: Problem, choice: Choice) -> bool:
    """Whether every tile of the result is sure to have its format, and not be zero or factors."""
    if problem.precision is not None:
        return True
    if choice.compresses or not all(x.table.exact for x in problem.operands if x is not None):
        return False
    # Only products that run in a format are sure to leave a dense sum.
    dense = _reached_tiles(problem, FORMAT_OF[without_repeats(choice.methods)] != ZERO.code)
    return bool((dense | (choice.result == ZERO.code)).all())


def _reached_tiles(problem: Problem, products: Mask) -> Mask:
    """Find the tiles that get one of `products` or a tile of C. Empty tiles count, being free."""
    reached: Mask = products.any(1) | (problem.facts.areas == 0)
    if problem.added is not None:
        reached = reached | (problem.added.table.codes != ZERO.code)
    return reached


def _zero_and_risky(table: TileTable) -> tuple[Mask, Mask]:
    """Find the tiles that are zero, and those that might not be finite."""
    zero = table.codes == ZERO.code
    risky = ~zero if table.norms is None else np.isnan(table.norms)
    return zero, risky
