"""Choosing an option for each item so that the cost is lowest within an error budget."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.devices import Floats


def cheapest(costs: Floats, errors: Floats, budget: float) -> NDArray[np.intp]:
    """Pick an option (column) for each item (row), at low cost and with errors within `budget`.

    Each item needs an option without error. An infinite error rules an option out.
    """
    # From here on the budget is 1, and so is the largest cost.
    errors = np.where(errors <= budget, errors, np.inf) / (budget or 1)
    costs = costs / max(costs.max(), 1)
    return _spend_the_rest(costs, errors, _choose_by_price(costs, errors))


def _choose_by_price(costs: Floats, errors: Floats) -> NDArray[np.intp]:
    """Bisect for the lowest price on error at which the cheapest options stay within the budget.

    The choice at any price is the best one for the error that it spends, but it may leave some.
    """
    items = np.arange(len(costs))
    choice = np.lexsort((costs, errors))[:, 0]  # The options without error always fit.
    low, high = -40.0, 80.0
    for _ in range(24):
        log_price = (low + high) / 2
        trial = (costs + 2.0**log_price * errors).argmin(1)
        if errors[items, trial].sum() <= 1:
            high = log_price
            choice = trial
        else:
            low = log_price
    return choice


def _spend_the_rest(costs: Floats, errors: Floats, choice: NDArray[np.intp]) -> NDArray[np.intp]:
    """Move items to cheaper options while they fit, first those that save most for their error."""
    items = np.arange(len(costs))
    while True:
        unspent = 1 - errors[items, choice].sum()
        extra = errors - errors[items, choice][:, None]
        saved = costs[items, choice][:, None] - costs
        possible = (saved > 0) & (extra <= unspent)
        with np.errstate(all="ignore"):
            worth = np.where(possible, saved / np.maximum(extra, 1e-300), 0)
        best = worth.argmax(1)
        by_worth = np.argsort(-worth[items, best], kind="stable")
        candidates = by_worth[: np.count_nonzero(worth.any(1))]
        spent = np.cumsum(np.maximum(extra[candidates, best[candidates]], 0))
        moved = candidates[spent <= max(unspent, 0)]
        if not len(moved):
            return choice
        choice[moved] = best[moved]
