"""The constants of ``tol``, and how its error budget is shared out.

With ε = min(tol, LARGEST_TOL), and all errors relative to the estimate of ‖exact‖, a product has

    budget = spendable · (ε − ERROR_MARGIN · float64's rounding − mirroring − compressing operands)

to spend on three errors, which are added in full:

    skipped products + ERROR_MARGIN · checked errors + (1 + budget) · narrowing of the result

Checked errors are those of rounding below float64, of dropping directions from factors, and of
compressing the result.
docs/accuracy.md gives the chances that go with the margins.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.methods import methods_in
from dask_gemm_mp.product.schedule.records import Chain, Schedule
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.placement import BlockId

#: For p probe vectors, ‖MΩ‖² is at worst ‖M‖²·χ²ₚ/p. So the estimate of a norm is too high by this
#: factor with a chance of at most P(χ²ₚ > p·2²) = 1.1e-7.
NORM_MARGIN = 2.0
#: The ratio of two independent estimates is too low by this factor with a chance of at most
#: P(Fₚ,ₚ < 4⁻²) = 6.4e-7.
ERROR_MARGIN = 4.0
#: An estimate from probes on both sides is too low by this factor with a chance of at most
#: P(χ²ₚ·χ²ₚ₋₁ < (p/32)²) = 1e-9.
SKEW_MARGIN = 32.0
#: Rounding is planned at 1/HEADROOM of what its check allows, as a redo costs more than a narrower
#: format saves. The true error varies with the data and with the order in which BLAS adds.
HEADROOM = 2.0

#: A larger tol is planned as this one, since the bounds neglect products of two errors.
LARGEST_TOL = 0.5
#: Float64's rounding is negligible if NORM_MARGIN times its worst case is below this share of tol.
NEGLIGIBLE_SHARE = 0.1
#: Then the rest of tol is spendable, and the audit warns only of a clear miss: above
#: NORM_MARGIN·tol, which is as far as its own estimate can be trusted.
SPENDABLE, ALARM = 1 - NEGLIGIBLE_SHARE, NORM_MARGIN
#: Otherwise the audit is the only guard against float64's rounding. It warns above this share of
#: tol, as it may read low, and only as much is spendable, so that a planned error does not trip it.
AUDITED_SHARE = 0.6
#: Methods are chosen within 1 − STORAGE_SHARE of the budget. The result's formats get the rest.
STORAGE_SHARE = 0.2
#: Of that rest, the result's formats may take this much. What they leave goes to the checks.
STORAGE_LIMIT = 0.9
#: Products of factors get this share of the budget, before anything else is chosen.
FACTORS_SHARE = 0.75
#: Of that, this much is kept for compressing their sums with C, if there is one. Tiles that are
#: compressed only once they are finished also get half of what the result's formats leave.
RESULT_SHARE = 0.3
#: Each of N such products may drop directions up to CUTOFF/√N of what the checks allow them all.
#: It is judged by a bound that takes the dropped directions to meet the other tile's largest.
#: Compressing their sums, which is checked with them, costs about twice as much as this does.
CUTOFF = 0.6
#: Compressing a dense operand for a product may cost this share of tol.
COMPRESSION_SHARE = 0.2
#: A nearly symmetric result is mirrored if that costs at most this share of tol.
SKEW_SHARE = 0.1
#: This share of the checks' squared budget is dealt out equally, and the rest as the model expects,
#: so that the model may be wrong about a small block.
EQUAL_SHARE = 0.2


def with_budgets(schedule: Schedule) -> Schedule:
    """`schedule` with the rounding error that each chain's sum may have after each update.

    Errors of different blocks add in squares, as they share no entry. Those of one block's chains
    add in full. A chain carries its error along, so its tasks' errors add as they really do.
    """
    tolerance = schedule.choice.tolerance
    if tolerance is None or tolerance.expected is None:
        return schedule
    parts = {
        (output.block, index): _expected(schedule, output.block, chain, tolerance.expected)
        for output in schedule.outputs
        for index, chain in enumerate(output.chains)
    }
    totals = sum((part[:, -1] for part in parts.values()), np.zeros(2))
    shares = np.maximum([1 - tolerance.factors_share, tolerance.factors_share], 1e-6)
    weights = shares / np.maximum(totals, 1e-300)
    expected = {key: np.sqrt(weights @ part) for key, part in parts.items() if part.any()}
    finals: dict[BlockId, float] = {}
    for (block, _), errors in expected.items():
        finals[block] = finals.get(block, 0.0) + errors[-1]
    total = sum(error**2 for error in finals.values())
    # The error of a block that is mirrored counts twice in the sum of squares.
    budget = tolerance.budget / (math.sqrt(2) if schedule.choice.symmetric else 1)
    budgets = {}
    for (block, index), errors in expected.items():
        share = (1 - EQUAL_SHARE) * finals[block] ** 2 / total + EQUAL_SHARE / len(finals)
        ramp = np.sqrt((1 - EQUAL_SHARE) * (errors / errors[-1]) ** 2 + EQUAL_SHARE)
        amounts = budget * math.sqrt(share) * errors[-1] / finals[block] * ramp
        budgets[block, index] = tuple(amounts.tolist())
    return replace(schedule, budgets=budgets)


def _expected(
    schedule: Schedule, block: BlockId, chain: Chain, model: tuple[Floats, Floats, Floats]
) -> Floats:
    """After each update, the expected squared rounding error and the products of factors."""
    rows, cols = (index.ravel() for index in schedule.layout.tiles_of(block))
    a, b, by_method = model
    by_inner = np.zeros((2, len(b)))
    for method in (m for m in methods_in(chain.methods) if m.checked):
        mask = np.broadcast_to(chain.methods == method.code, (len(rows), len(b), len(cols)))
        if method.uses_cutoff:
            by_inner[1] += mask.sum((0, 2))
        else:
            sizes = np.einsum("ilj,il,lj->l", mask, a[rows], b[:, cols]) + 1e-200 * mask.any((0, 2))
            by_inner[0] += by_method[method.code] * sizes
    return np.cumsum([by_inner[:, list(u.inner)].sum(1) for u in chain.updates], axis=0).T
