"""The constants of ``tol``, and how its error budget is shared out.

With ε = min(tol, LARGEST_TOL), and all errors relative to the estimate of ‖exact‖, a product has

    budget = spendable · (ε − ERROR_MARGIN · float64's rounding − mirroring − compressing operands)

to spend on four errors, which are added in full:

    skipped products + ERROR_MARGIN · checked errors + (1 + budget) · narrowing of the result
    + NORM_MARGIN · compressing finished tiles

Checked errors are those of rounding below float64, and of dropping directions from factors. The
last error is measured in full, and also gets what the checks of its block leave.
`schedule.budgets` shares the checked errors out among the tasks.
docs/accuracy.md gives the chances that go with the margins.
"""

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
#: Where it is negligible, this share of tol may be spent.
SPENDABLE = 1 - NEGLIGIBLE_SHARE
#: The audit then warns only above this multiple of tol, as its own estimate may be that much high.
ALARM = NORM_MARGIN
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
#: A result of factors has a few dense tiles, which then take most of its bytes. Rounding those to
#: float32 is measured, and mostly costs less than this. A budget twice as large sets it aside.
DENSE_TILES_IN_FLOAT32 = NORM_MARGIN * 2e-8
#: Each of N products of factors may drop up to CUTOFF/√N of what the checks allow them all.
#: Compressing their sums, which is checked with them, costs a little more than this does.
CUTOFF = 0.45
#: Compressing a dense operand for a product may cost this share of tol.
COMPRESSION_SHARE = 0.2
#: A nearly symmetric result is mirrored if that costs at most this share of tol.
SKEW_SHARE = 0.1
