"""How far a factor is from K, and how far that moves a log-likelihood from the one that was meant.

For a symmetric error Δ, ‖K^(-1/2)·Δ·K^(-1/2)‖ is at most ‖U·K⁻¹·Δ·U⁻¹‖ with any diagonal U, and
probes estimate the latter. It is tight if U holds the units in which Δ was kept small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import dask
import numpy as np

from dask_gemm_mp.cholesky import graph as left_looking
from dask_gemm_mp.cholesky import solve
from dask_gemm_mp.cholesky.graph import Audit
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling
from dask_gemm_mp.fitting.nugget import AIM, FINEST_TOL, LIKELIHOOD_LIMIT, MARGIN
from dask_gemm_mp.matrix import matvec, sketch
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import Meant
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats

#: Scaling to a unit diagonal raises an error by at most 2**-least_share. The audit's margin covers
#: that down to here, so a diagonal that only rounding made uneven needs no second audit.
_NEARLY_EVEN = -0.25
#: The steps of subspace iteration that estimate the largest eigenvalue of K⁻¹.
_STEPS = 4
#: No pivot of a positive semidefinite kernel is below this share of its nugget, once rounded.
_LEAST_PIVOT = 0.9
#: Probes travel in a graph, at 128 bytes a row. Dask's warning of that is of no use to the user.
_QUIET = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@dataclass(eq=False)
class Errors:
    """The errors of the factor `lower` of K = H + Hᵀ. Each is measured when it is first needed."""

    half: LazyMatrix
    lower: LazyMatrix
    diagonal: Floats  #: That of `lower`.
    meant: Meant | None
    stored_with: float | None  #: K's own ``tol``.
    known_sizes: tuple[float, DiagonalScaling | None] | None = None  #: `left_looking.sizes_of` K.
    accepted: float = -1  #: The largest error that profiles get.

    @cached_property
    def sizes(self) -> tuple[float, DiagonalScaling | None]:
        return self.known_sizes or left_looking.sizes_of(self.half)

    @cached_property
    def plain(self) -> Audit:
        return left_looking.probed_error(self.half, self.lower, self.sizes[0], self.accepted)

    @cached_property
    def in_units(self) -> Audit:
        if (units := self.sizes[1]) is None or units.least_share > _NEARLY_EVEN:
            return self.plain
        return left_looking.probed_in_units(self.half, self.lower, units)

    @property
    def likelihood(self) -> float:
        return math.hypot(*self.parts)

    def spoils_likelihood(self, misfit: float = 1.0) -> bool:
        """Whether `misfit` times `likelihood` is past the limit. A nugget may deny it for free."""
        limit = LIKELIHOOD_LIMIT / misfit
        if self.meant and self.meant.nugget and (least := self.meant.nugget[1]):
            own = self.plain.error * 2.0 ** min(self.sizes[0], 1023)
            small = MARGIN * math.hypot(self.meant.error, own) <= limit * least
            if small and self.diagonal.min(initial=np.inf) >= math.sqrt(_LEAST_PIVOT * least):
                return False
        return not self.likelihood <= limit

    @cached_property
    def parts(self) -> tuple[float, float]:
        """The errors of a log-likelihood from storing K, and from factoring it."""
        if not self.diagonal.size or not (self.meant or self.lower.table.tol):
            return 0.0, 0.0
        # As many probes as the sketch has are enough, and a solve with them is faster.
        units, residual = self.in_units.units, self.in_units.residual
        fewer = residual[:, : sketch.COUNT] * math.sqrt(residual.shape[1] / sketch.COUNT)
        sides = [(units, fewer), *self._lost_in_storage()]
        parts = np.hsplit(self._solve(np.hstack([x for _, x in sides])), len(sides))
        with np.errstate(all="ignore"):
            own, *stored = (
                float(np.exp2(log2_norm(units[:, None] * x)))
                for (units, _), x in zip(sides, parts, strict=True)
            )
        return MARGIN * (stored[0] if stored else self._bound_for_storage()), MARGIN * own

    def _lost_in_storage(self) -> list[tuple[Floats, Floats]]:
        """The units of K's probes, and what K lacks times them; nothing if it has none to use."""
        if not (self.meant and self.meant.probes):
            return []
        with np.errstate(all="ignore"), dask.config.set(_QUIET):
            (rows, cols), product, _ = matvec.with_terms(self.meant.probes)
            omega = sketch.vectors(0, len(rows)) / cols[:, None]
            lost = rows[:, None] * product - matvec.apply_sum([self.half, self.half.T], omega)
        return [(cols, lost)] if np.isfinite(lost).all() else []

    def _bound_for_storage(self) -> float:
        """‖Δ‖·‖K⁻¹‖₂, from the bound on Δ that K carries."""
        if not self.meant or not (self.meant.error or self.meant.relative):
            return 0.0
        unit: float = 2.0 ** (self.sizes[0] / 2)
        share = self.meant.error / unit / unit + self.meant.relative
        return share * self._inverse_norm(np.array([unit]))

    def _inverse_norm(self, units: Floats) -> float:
        """An estimate of ‖U·K⁻¹·U‖₂."""
        x = sketch.vectors(0, len(self.diagonal))
        with np.errstate(all="ignore"):
            for _ in range(_STEPS):
                x = units[:, None] * self._solve(units[:, None] * np.linalg.qr(x).Q)
                if not np.isfinite(x).all():
                    return math.inf
        return float(np.linalg.norm(x, 2))

    def _solve(self, b: Floats) -> Floats:
        with dask.config.set(_QUIET):
            return solve.solve(self.lower, b, (False, True))

    @cached_property
    def enough(self) -> float:
        """A ``tol`` that is small enough for the likelihood of data that fit the model."""
        enough, units = 0.0, self.sizes[1]
        if units is not None:
            enough = AIM / self._inverse_norm(np.sqrt(units.diagonal)) / 2.0**units.log_norm
        # That bound is for a K that is stored as it is. Sums and scalings may lose more.
        for tol, part in zip((self.stored_with, self.lower.table.tol), self.parts, strict=True):
            if tol and part > AIM:
                enough = min(enough, tol * AIM / part)
        return enough

    def advise(self, misfit: float) -> str:
        """What to do about a spoilt likelihood."""
        enough = self.enough / misfit
        if not enough >= FINEST_TOL:
            return "Leave out tol, or raise the nugget, as even float64 may lose that much"
        verb = "Store K and factor it" if self.meant else "Factor it"
        return f"{verb} with tol={10.0 ** math.floor(math.log10(enough)):.0e}"
