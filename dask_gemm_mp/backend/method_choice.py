"""Spending an error budget on the methods of tile products, for products and Cholesky alike."""

from __future__ import annotations

import itertools

import numpy as np

from dask_gemm_mp.backend.method import Facts, Method, Rates
from dask_gemm_mp.backend.methods import FORMAT_OF, METHODS, SKIP, in_format
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes

#: Each of these shares of the budget is tried for skips, and the fastest choice is kept.
SKIP_SHARES = (0.0, 0.3, 0.6, 0.8, 0.95)


def choose(
    facts: Facts, rates: Rates, budget: float, margins: tuple[float, float] = (1.0, 1.0)
) -> Codes:
    """Choose the fastest methods whose errors together stay within `budget` (Frobenius norm).

    Every product starts in float64. Some are skipped, and others then step down a ladder of ever
    faster and less accurate methods, both in order of error for the time that they save. The bound
    on what is skipped and the expected rounding error add in full, each times its margin.

    An all-or-nothing method gets all products instead, if that is within `budget` and faster.
    Products that require a method count as exact here, and `with_required_methods` hands them over.
    """
    skip_margin, rounding_margin = margins
    count = facts.bounds.size
    volumes = _count_multiplications(facts).ravel()
    ladder = _build_ladder(rates)
    costs = np.array([method.cost(rates) for method in ladder])
    codes = np.array([method.code for method in ladder], np.uint8)
    skip_order, skip_errors = _order_skips(facts)
    skip_errors *= skip_margin
    step_products, step_errors = _order_steps(facts, ladder, costs, volumes)

    def attempt(skip_share: float) -> tuple[float, Codes]:
        """Give the time and the methods if skips may take this share of the budget."""
        skips = int(np.searchsorted(skip_errors, skip_share * budget, "right"))
        runs = np.ones(count, bool)
        runs[skip_order[:skips]] = False
        spent = skip_errors[skips - 1] if skips else 0
        for_rounding = (budget - spent) / rounding_margin
        # Multiplying by `runs` zeroes the error, the time and the code of a skipped product.
        running_total = np.cumsum(step_errors * runs[step_products])
        steps = np.searchsorted(running_total, for_rounding**2, "left")
        rungs = np.bincount(step_products[:steps], minlength=count)
        return (costs[rungs] * runs) @ volumes, codes[rungs] * runs

    candidates = [attempt(share) for share in SKIP_SHARES]
    for method in METHODS:
        time = method.time(facts, rates)
        if time == np.inf:
            continue
        if squared_error(facts, method).sum() < (budget / rounding_margin) ** 2:
            nonzero = facts.bounds.ravel() > 0
            everywhere = np.where(nonzero, np.uint8(method.code), np.uint8(SKIP.code))
            candidates.append((time * volumes[nonzero].sum(), everywhere))
    _, fastest = min(candidates, key=lambda candidate: candidate[0])
    return fastest.reshape(facts.bounds.shape)


def with_required_methods(facts: Facts, methods: Codes) -> Codes:
    """Give each product that runs to the method that it requires, if there is one."""
    for method in METHODS:
        required = method.required_for(facts)
        if required is not None:
            runs = FORMAT_OF[methods] != ZERO.code
            methods = np.where(required & runs, np.uint8(method.code), methods)
    return methods


def squared_error(facts: Facts, method: Method) -> Floats:
    """Give the squared error to plan for in each product: 0 where it requires its own method."""
    errors = method.squared_error(facts) / method.certainty**2
    errors = np.broadcast_to(errors, facts.bounds.shape)
    for other in METHODS:
        required = other.required_for(facts)
        if required is not None:
            errors = errors * ~required
    return errors


def _count_multiplications(facts: Facts) -> Floats:
    """Count the multiplications of each product. A required method may need fewer than BLAS."""
    volumes = facts.areas[:, None, :] * facts.sizes[1][:, None]
    for method in METHODS:
        required = method.required_for(facts)
        if required is not None:
            volumes = volumes * np.where(required, method.work(facts), 1)
    return volumes


def _build_ladder(rates: Rates) -> list[Method]:
    """List from float64 down each method that is faster at `rates` than all more accurate ones."""
    ladder = [in_format(FLOAT64)]
    mixable = [method for method in reversed(METHODS) if not method.all_or_nothing]
    for _, equally_accurate in itertools.groupby(mixable, lambda method: method.digits):
        fastest = min(equally_accurate, key=lambda method: (method.cost(rates), method.code))
        if fastest.cost(rates) < ladder[-1].cost(rates):
            ladder.append(fastest)
    return ladder


def _order_steps(
    facts: Facts, ladder: list[Method], costs: Floats, volumes: Floats
) -> tuple[np.ndarray, Floats]:
    """Order all steps down the ladder. Give each step's product and the squared error it adds."""
    errors = np.maximum.accumulate([squared_error(facts, method).ravel() for method in ladder])
    added_errors = np.diff(errors, axis=0)
    saved_times = -np.diff(costs)[:, None] * np.maximum(volumes, 1)
    # A product takes its steps in turn, so no step may be cheaper than the one before it.
    prices = np.maximum.accumulate(added_errors / saved_times, axis=0)
    order = np.argsort(prices.ravel(), kind="stable")
    return order % facts.bounds.size, added_errors.ravel()[order]


def _order_skips(facts: Facts) -> tuple[np.ndarray, Floats]:
    """Give all products in the order to skip them, and the total error once each is skipped."""
    # Errors add in full within a tile of the result, and in squares between tiles.
    smallest_first = np.argsort(facts.bounds, axis=1, kind="stable")
    tile_errors = np.cumsum(np.take_along_axis(facts.bounds, smallest_first, 1), axis=1)
    added = np.diff(tile_errors**2, axis=1, prepend=0)
    prices = np.maximum.accumulate(added, axis=1) / np.maximum(facts.areas, 1)[:, None, :]
    order = np.argsort(prices.ravel(), kind="stable")
    numbers = np.arange(added.size).reshape(added.shape)
    products = np.take_along_axis(numbers, smallest_first, 1).ravel()[order]
    return products, np.sqrt(np.cumsum(added.ravel()[order]))
