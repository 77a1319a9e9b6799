"""Choosing an option for each item so that the cost is lowest within an error budget."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.devices import Floats


def cheapest(costs: Floats, errors: Floats, budget: float) -> NDArray[np.intp]:
    """An option (column) for each item (row), of low total cost and total error within `budget`.

    Each item needs an option without error; an infinite error rules an option out. A price on error
    gives the best choice for the budget that it spends, and single changes then spend the rest.
    """
    items = np.arange(len(costs))
    errors = np.where(errors <= budget, errors, np.inf) / (budget or 1)
    costs = costs / max(costs.max(), 1)
    low, high = -40.0, 80.0
    choice = np.lexsort((costs, errors))[:, 0]
    for _ in range(24):
        price = (low + high) / 2
        trial = (costs + 2.0**price * errors).argmin(1)
        if errors[items, trial].sum() <= 1:
            high, choice = price, trial
        else:
            low = price
    while True:
        spare = 1 - errors[items, choice].sum()
        extra = errors - errors[items, choice][:, None]
        saved = costs[items, choice][:, None] - costs
        with np.errstate(all="ignore"):
            worth = np.where((saved > 0) & (extra <= spare), saved / np.maximum(extra, 1e-300), 0)
        best = worth.argmax(1)
        order = np.argsort(-worth[items, best], kind="stable")[: np.count_nonzero(worth.any(1))]
        order = order[np.cumsum(np.maximum(extra[order, best[order]], 0)) <= max(spare, 0)]
        if not len(order):
            return choice
        choice[order] = best[order]
