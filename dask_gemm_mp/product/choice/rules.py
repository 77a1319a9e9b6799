"""The choice for a product without ``tol``: the rules of ``precision=`` and ``compute=``."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.methods import FORMAT_OF, IN_FORMAT, NAN_CHECK, SKIP
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, WIDER, ZERO, Codes, Format, widest
from dask_gemm_mp.tile.table import TileTable


def choose_by_rules(problem: Problem) -> Choice:
    """The methods and the result's map that follow from the caller's options and the operands."""
    result, device = _result_map(problem), problem.machine.device
    wanted = _wanted_formats(problem, result)
    notes = tuple(
        f"{FORMATS[code]} products run in {FORMATS[device.runs_as[code]]} on {device.name}"
        for code in np.unique(wanted)
        if device.runs_as[code] != code
    )
    methods = skip_zeros(problem, IN_FORMAT[device.runs_as][wanted], result)
    return Choice(methods, result, problem.symmetric and np.array_equal(result, result.T), notes)


def has_named_map(problem: Problem) -> bool:
    """Whether the result takes a map that the user named, for the product or for C."""
    return problem.precision is not None or (_takes_map_of_c(problem) and not problem.is_probed)


def _takes_map_of_c(problem: Problem) -> bool:
    """A dtype alone, or formats that ``tol`` chose, never make a result narrower."""
    return problem.c is not None and problem.c.table.named and not _remembers_tol(problem)


def _remembers_tol(problem: Problem) -> bool:
    return bool(problem.remembered_tol or (problem.c and problem.c.table.tol))


def _result_map(problem: Problem) -> Codes:
    if problem.precision is not None:
        return problem.precision
    a, b = problem.a.table.codes, problem.b.table.codes
    result: Codes = WIDER[WIDER[widest(a, 1)[:, None], widest(b, 0)], FLOAT32.code]
    if problem.c is not None:
        of_c = problem.c.table.codes
        widened = WIDER[result, of_c]
        if not _remembers_tol(problem):
            # A tile that C dropped has no format to pass on, so it takes the widest that C has.
            widest_of_c = WIDER[result, widest(of_c.ravel(), 0)]
            widened = np.where(of_c == ZERO.code, widest_of_c, widened)
        result = np.where(_takes_map_of_c(problem) & (of_c != ZERO.code), of_c, widened)
    if isinstance(problem.compute, Format):
        result = WIDER[result, problem.compute.code]
    return result


def _wanted_formats(problem: Problem, result: Codes) -> Codes:
    """A format for each (i, l, j), with length 1 along the axes that it does not depend on."""
    compute = problem.compute
    if compute is None:
        adds_c = problem.c is not None and not _remembers_tol(problem)
        compute = "output" if adds_c or problem.precision is not None else "operands"
    if isinstance(compute, Format):
        return np.full((1, 1, 1), compute.code, np.uint8)
    if compute == "output":
        return WIDER[result, FLOAT32.code][:, None, :]  # type: ignore[no-any-return]
    maps = problem.a.table.codes, problem.b.table.codes
    a, b = (x[:1, :1] if (x == x.flat[0]).all() else x for x in maps)
    return WIDER[a[:, :, None], b[None]]


def skip_zeros(problem: Problem, methods: Codes, result: Codes) -> Codes:
    """`methods` for every (i, l, j), less the products that are known to add nothing."""
    skip = np.uint8(SKIP.code)
    if not problem.alpha:
        return np.broadcast_to(skip, problem.shape)
    (zero_a, risky_a), (zero_b, risky_b) = (
        _zero_and_risky(x.table) for x in (problem.a, problem.b)
    )
    if zero_a.any() or zero_b.any():
        instead = np.where(risky_a[:, :, None] | risky_b, np.uint8(NAN_CHECK.code), skip)
        methods = np.where(zero_a[:, :, None] | zero_b, instead, methods)
    rows, inner, cols = problem.sizes
    for nothing in (
        (result == ZERO.code)[:, None, :],
        (rows == 0)[:, None, None],
        (inner == 0)[:, None],
        cols == 0,
    ):
        if nothing.any():
            methods = np.where(nothing, skip, methods)
    return np.broadcast_to(methods, problem.shape)


def without_unreached_tiles(problem: Problem, choice: Choice) -> Choice:
    """`choice` with a zero tile wherever nothing is added, unless the caller named its format."""
    reached = _reached(problem, without_repeats(choice.methods) != SKIP.code)
    kept = (reached | reached.T if choice.symmetric else reached) | (problem.precision is not None)
    wide = bool((choice.result == FLOAT64.code).any())
    return replace(choice, result=choice.result * kept, wide=wide)


def is_exact(problem: Problem, choice: Choice) -> bool:
    """Whether every tile of the result is sure to have its format, and not be zero or factors."""
    if problem.precision is not None:
        return True
    surely = _reached(problem, FORMAT_OF[without_repeats(choice.methods)] != ZERO.code)
    known = all(x.table.exact for x in problem.operands if x is not None)
    return known and not (choice.compresses or (choice.result * ~surely).any())


def _reached(problem: Problem, products: Mask) -> Mask:
    """The tiles that get one of `products` or a tile of C. An empty tile costs nothing anyway."""
    reached: Mask = products.any(1) | (problem.facts.areas == 0)
    return reached | (problem.added is not None and problem.added.table.codes != ZERO.code)


def _zero_and_risky(table: TileTable) -> tuple[np.ndarray, np.ndarray]:
    """The tiles that are zero, and those that might not be finite."""
    zero = table.codes == ZERO.code
    return zero, ~zero if table.norms is None else np.isnan(table.norms)
