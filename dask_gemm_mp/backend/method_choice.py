"""Spending an error budget on the methods of tile products, for products and Cholesky alike."""

from __future__ import annotations

import itertools

import numpy as np

from dask_gemm_mp.backend.method import Facts, Method, Rates
from dask_gemm_mp.backend.methods import FORMAT_OF, METHODS, in_format
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes

#: Each of these shares of the budget is tried for skips, and the fastest choice is kept.
SKIP_SHARES = (0.0, 0.3, 0.6, 0.8, 0.95)


def choose(
    facts: Facts, rates: Rates, budget: float, margins: tuple[float, float] = (1.0, 1.0)
) -> Codes:
    """The fastest methods whose errors together stay within `budget`, in the Frobenius norm.

    It takes skips, then steps down the ladder, in order of error for the time that they save. The
    bound on what is skipped and the expected rounding error add in full, each times its margin.
    A method that runs alone gets all products instead, if that is within `budget` and faster.
    Products that a method claims count as exact here; `with_required_methods` then hands them over.
    """
    ladder, shape, count = _ladder(rates), facts.bounds.shape, facts.bounds.size
    volumes = facts.areas[:, None, :] * facts.sizes[1][:, None]
    for method in METHODS:
        if (claimed := method.required_for(facts)) is not None:
            volumes = volumes * np.where(claimed, method.work(facts), 1)
    volumes, costs = volumes.ravel(), np.array([method.cost(rates) for method in ladder])
    skip_order, skip_errors = _skips_in_order(facts)
    skip_errors *= margins[0]
    errors = np.maximum.accumulate([squared_error(facts, method).ravel() for method in ladder])
    added = np.diff(errors, axis=0)
    prices = added / (-np.diff(costs)[:, None] * np.maximum(volumes, 1))
    step_order = np.argsort(np.maximum.accumulate(prices, axis=0).ravel(), kind="stable")
    step_products, step_errors = step_order % count, added.ravel()[step_order]

    def attempt(share: float) -> tuple[float, Codes]:
        skips = int(np.searchsorted(skip_errors, share * budget, "right"))
        kept = np.ones(count, bool)
        kept[skip_order[:skips]] = False
        left = (budget - (skip_errors[skips - 1] if skips else 0)) / margins[1]
        steps = np.searchsorted(np.cumsum(step_errors * kept[step_products]), left**2, "left")
        rungs = np.bincount(step_products[:steps], minlength=count)
        codes = np.array([method.code for method in ladder], np.uint8)
        return (costs[rungs] * kept) @ volumes, codes[rungs] * kept

    found = [attempt(share) for share in SKIP_SHARES]
    for method in (m for m in METHODS if m.all_or_nothing and m.name in rates and m.suits(facts)):
        if squared_error(facts, method).sum() < (budget / margins[1]) ** 2:
            codes = np.uint8(method.code) * (facts.bounds.ravel() > 0)
            found.append((method.cost(rates) * volumes.sum(), codes))
    return min(found, key=lambda choice: choice[0])[1].reshape(shape)


def with_required_methods(facts: Facts, methods: Codes) -> Codes:
    """`methods`, with each product that runs given to the method that claims it, if any does."""
    for method in METHODS:
        if (claimed := method.required_for(facts)) is not None:
            runs = FORMAT_OF[methods] != ZERO.code
            methods = np.where(claimed & runs, np.uint8(method.code), methods)
    return methods


def squared_error(facts: Facts, method: Method) -> Floats:
    """`Method.squared_error` of each product, or 0 where another method claims it."""
    errors = np.broadcast_to(method.squared_error(facts), facts.bounds.shape)
    for other in METHODS:
        if (claimed := other.required_for(facts)) is not None:
            errors = errors * ~claimed
    return errors


def _ladder(rates: Rates) -> list[Method]:
    """From float64 down, each method that is faster at `rates` than all more accurate ones."""
    ladder, mixable = [in_format(FLOAT64)], [m for m in METHODS if not m.all_or_nothing]
    for _, equals in itertools.groupby(reversed(mixable), lambda method: method.digits):
        fastest = min(equals, key=lambda method: (method.cost(rates), method.code))
        if fastest.cost(rates) < ladder[-1].cost(rates):
            ladder.append(fastest)
    return ladder


def _skips_in_order(facts: Facts) -> tuple[np.ndarray, Floats]:
    """All products in the order to skip them, and the error once each is skipped."""
    within = np.argsort(facts.bounds, axis=1, kind="stable")
    totals = np.cumsum(np.take_along_axis(facts.bounds, within, 1), axis=1)
    added = np.diff(totals**2, axis=1, prepend=0)
    prices = np.maximum.accumulate(added, axis=1) / np.maximum(facts.areas, 1)[:, None, :]
    order = np.argsort(prices.ravel(), kind="stable")
    numbers = np.take_along_axis(np.arange(added.size).reshape(added.shape), within, 1)
    return numbers.ravel()[order], np.sqrt(np.cumsum(added.ravel()[order]))
