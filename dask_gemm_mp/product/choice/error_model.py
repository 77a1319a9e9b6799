"""What probes say about a product, and the errors that follow from its tile norms."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.method_choice import squared_error
from dask_gemm_mp.backend.methods import METHODS, SKIP, methods_in
from dask_gemm_mp.product.choice.budget import NORM_MARGIN
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, Codes

#: Applying α and β and adding the two terms round at most this many more times.
FINAL_ROUNDINGS = 4
#: Norms within 2 to ± this power need no scale: the squares of their products stay in range.
_UNSCALED = 200


@dataclass(frozen=True, eq=False)
class Probed:
    """What the probe step measured."""

    product: Floats  #: A(BΩ), in the scale of A times that of B.
    addend: Floats  #: CΩ, in the scale of C.
    #: A, B and C were divided by 2 to these powers.
    scales: tuple[int, int, int]
    #: log2 of the tile norms of A, B and C; None for an operand that is not read.
    norms: tuple[Floats | None, Floats | None, Floats | None]
    #: `product` with a random sign on each term of its sums, if `probe_scrambled` has run.
    scrambled: Floats | None = None
    #: If the operands were compressed after the probe, the share of the tolerance that this used.
    spent: float = 0.0
    #: The diagonal of AB, in the scale of `product`, if that is a Gram matrix.
    diagonal: Floats | None = None


def scale_for(norms: Floats | None) -> int:
    """Return the power of 2 to divide a matrix by to keep its probes in range. It is mostly 0."""
    if norms is None or not np.isfinite(norms).any():
        return 0
    top = int(norms[np.isfinite(norms)].max())
    return top if abs(top) > _UNSCALED else 0


class ErrorModel:
    """Bounds on each term of αAB + βC, and the errors that follow, all relative to ‖exact‖."""

    def __init__(
        self,
        problem: Problem,
        products: Floats,
        addend: Floats,
        log_product: float,
        log_exact: float,
    ) -> None:
        """The arguments are log2 of |α|‖A(i,l)‖‖B(l,j)‖, |β|‖C(i,j)‖, ‖αAB‖ and ‖exact‖."""
        self.problem = problem
        self.log_exact = log_exact
        self.addend = from_logs(addend - log_exact)
        bounds = from_logs(products - log_exact)
        # A tile product is rarely as large as its bound. With random signs it is smaller by the
        # square root of the inner size; the probes tell when it is more than that.
        size = float(from_logs(np.array(log_product - log_exact)))
        self._coherence = size / max(_norm(bounds), 1e-150)
        typical = bounds * self._typical_shares(problem)[:, None]
        self.facts = replace(problem.facts, bounds=bounds, typical=typical)

    def take_bounds(self, other: ErrorModel) -> None:
        """Take the worst cases from `other`, and keep the typical sizes."""
        self.facts = replace(self.facts, bounds=other.facts.bounds)
        self.addend = other.addend

    def _typical_shares(self, problem: Problem) -> Floats:
        """For each inner tile, the expected norm of its products over their bounds."""
        return np.maximum(self._coherence, np.maximum(problem.sizes[1], 1) ** -0.5)

    def expected_factors(self, problem: Problem) -> tuple[Floats, Floats, Floats] | None:
        """Return `Tolerance.expected` for `problem`, whose tiles may be finer than the model's."""
        a, b = problem.a.table.norms, problem.b.table.norms
        if a is None or b is None:
            return None
        # For each l, the size of A's column moves to B's row, so that both factors stay in range.
        top = np.maximum(a.max(0), -1e6)
        shares = self._typical_shares(problem)
        b = b + (top + np.log2(shares))[:, None]
        # Each method is asked for its error on one float64 product with a typical norm of 1.
        codes = np.full((1, 1), FLOAT64.code, np.uint8)
        one = np.ones((1, 1, 1))
        unit = Facts(problem.sizes, (codes, codes), None, bounds=one / shares.min(), typical=one)
        by_method = np.array([np.mean(method.squared_error(unit)) for method in METHODS])
        of_a = from_logs(a - top) ** 2
        of_b = from_logs(b - max(b.max(), -1e6)) ** 2
        return of_a, of_b, by_method

    def rounding(self, methods: Codes) -> float:
        """The expected rounding error below float64. Those of different products add in squares."""
        used = (m for m in methods_in(methods) if m.checked)
        return math.sqrt(sum(squared_error(self.facts, m)[methods == m.code].sum() for m in used))

    def skip_error(self, methods: Codes) -> float:
        """The bound ‖Σₗ ‖A(i,l)‖‖B(l,j)‖‖ over the skipped products."""
        return NORM_MARGIN * _norm(np.where(methods == SKIP.code, self.facts.bounds, 0).sum(1))

    def float64_error(self, log_size: float | None = None) -> float:
        """The expected error u·(growth·‖terms‖ + ‖βC‖); `log_size` is log2 ‖terms‖, if probed."""
        size = _norm(self.facts.typical if log_size is None else from_logs(np.array(log_size)))
        return FLOAT64.roundoff * (self.facts.growth * size + _norm(self.addend))

    def float64_bound(self) -> float:
        """The worst case u·((k + 4)·‖|A||B|‖ + 4·‖βC‖), for an inner dimension of k."""
        terms = int(self.problem.sizes[1].sum()) + FINAL_ROUNDINGS
        addend = FINAL_ROUNDINGS * _norm(self.addend)
        return FLOAT64.roundoff * (terms * _norm(self.facts.bounds.sum(1)) + addend)


def from_logs(logs: Floats) -> Floats:
    """Return 2**logs, clipped so that squares stay in range. Only true zeros become 0."""
    return np.where(logs == -np.inf, 0.0, np.exp2(np.clip(logs, -300, 300)))


def _norm(values: Floats) -> float:
    return math.sqrt(np.square(values).sum())
