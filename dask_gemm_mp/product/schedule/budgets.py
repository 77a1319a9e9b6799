"""Under ``tol``, the share of the error budget that each update checks its partial sum against."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.methods import methods_in
from dask_gemm_mp.product.schedule.records import Chain, Schedule
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import BlockId

#: This share of the squared budget is dealt out equally, and the rest as the model expects, so
#: that the model may be wrong about a small block or an early update.
_EQUAL_SHARE = 0.2


def assign_budgets(schedule: Schedule) -> Schedule:
    """Return a schedule with the rounding error that each chain's sum may have after each update.

    Errors of different blocks add in squares, as they share no entry. Those of one block's chains
    add in full. A chain carries its error along, so its tasks' errors add as they really do.
    """
    tolerance = schedule.choice.tolerance
    if tolerance is None or tolerance.expected is None:
        return schedule
    by_chain = {
        (output.block, index): _expected_errors(schedule, output.block, chain, tolerance.expected)
        for output in schedule.outputs
        for index, chain in enumerate(output.chains)
    }
    # The two kinds of error are in different units, so each is scaled to its share of the total.
    totals = sum((kinds[:, -1] for kinds in by_chain.values()), np.zeros(2))
    shares = np.maximum([1 - tolerance.factors_share, tolerance.factors_share], 1e-6)
    weights = shares / np.maximum(totals, 1e-300)
    expected = {key: np.sqrt(weights @ kinds) for key, kinds in by_chain.items() if kinds.any()}

    by_block: dict[BlockId, float] = defaultdict(float)
    for (block, _), errors in expected.items():
        by_block[block] += errors[-1]
    total = sum(error**2 for error in by_block.values())

    budget = tolerance.budget
    if schedule.choice.symmetric:
        budget /= math.sqrt(2)  # The error of a mirrored block counts twice in the sum of squares.
    budgets = {}
    for (block, index), errors in expected.items():
        share = (1 - _EQUAL_SHARE) * by_block[block] ** 2 / total + _EQUAL_SHARE / len(by_block)
        for_chain = budget * math.sqrt(share) * errors[-1] / by_block[block]
        # The allowance grows with the expected error, and is whole at the last update.
        ramp = np.sqrt((1 - _EQUAL_SHARE) * (errors / errors[-1]) ** 2 + _EQUAL_SHARE)
        budgets[block, index] = tuple((for_chain * ramp).tolist())
    return replace(schedule, budgets=budgets)


def _expected_errors(
    schedule: Schedule, block: BlockId, chain: Chain, model: tuple[Floats, Floats, Floats]
) -> Floats:
    """Return two running totals, with a column for each update of the chain.

    Row 0 is the expected squared rounding error, by the `model` of `Tolerance.expected`. Row 1
    counts the products of factors, each of which may drop the same amount.
    """
    rows, cols = (index.ravel() for index in schedule.layout.tiles_of(block))
    a, b, by_method = model
    by_inner = np.zeros((2, len(b)))
    for method in methods_in(chain.methods):
        if not method.checked:
            continue
        mask = np.broadcast_to(chain.methods == method.code, (len(rows), len(b), len(cols)))
        if method.uses_cutoff:
            by_inner[1] += mask.sum((0, 2))
        else:
            sizes = np.einsum("ilj,il,lj->l", mask, a[rows], b[:, cols])
            # A product whose expected error underflows must still get a budget, and be checked.
            sizes = np.where(mask.any((0, 2)), sizes + 1e-200, sizes)
            by_inner[0] += by_method[method.code] * sizes
    by_update = [by_inner[:, schedule.tiles_in(link)].sum(1) for link in chain.links]
    return np.cumsum(by_update, axis=0).T
