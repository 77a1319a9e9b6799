"""How far a factor is from K, and how far that moves a log-likelihood from the exact one.

An error Δ in K moves the log-likelihood by about ‖K^(-1/2)·Δ·K^(-1/2)‖. For a symmetric Δ that is
at most ‖U·K⁻¹·Δ·U⁻¹‖ with any diagonal U, which random vectors can estimate. The bound is tight
if U holds the units in which Δ was kept small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import dask
import numpy as np

from dask_gemm_mp.cholesky import audit, solve
from dask_gemm_mp.cholesky.audit import Audit, Sizes
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling
from dask_gemm_mp.fitting.nugget import AIM, FINEST_TOL, LIKELIHOOD_LIMIT, MARGIN
from dask_gemm_mp.matrix import matvec, sketch
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import ExactSketch, NuggetFacts
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import StorageError

#: Scaling to a unit diagonal raises an error by at most 2**-least_share. The audit's margin covers
#: that down to here, so a diagonal that only rounding made uneven needs no second audit.
_NEARLY_EVEN = -0.25
#: The steps of subspace iteration that estimate the largest eigenvalue of K⁻¹.
_STEPS = 4
#: No pivot of a positive semidefinite kernel is below this share of its nugget, once rounded.
_LEAST_PIVOT = 0.9
#: Probes travel in a graph, at 128 bytes a row. Dask's warning of that is of no use to the user.
_QUIET = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


class Origin(NamedTuple):
    """How K was stored. `Errors` keeps this, and not K, whose memory can then be freed."""

    tol: float | None
    error: StorageError | None  #: None if no ``tol`` has touched K.
    sketch: ExactSketch | None
    nugget: NuggetFacts | None


class Parts(NamedTuple):
    """The two parts of the error of a log-likelihood."""

    storage: float
    factorization: float


class _Sample(NamedTuple):
    """An error Δ as random vectors Ω show it: `product` is Δ·U⁻¹·Ω, where U = diag(units)."""

    units: Floats
    product: Floats


@dataclass(eq=False)
class Errors:
    """The errors of the factor `lower` of K = H + Hᵀ. Each is measured when it is first needed."""

    half: LazyMatrix  #: H.
    lower: LazyMatrix
    diagonal: Floats  #: The diagonal of `lower`.
    origin: Origin
    #: `sizes`, if the factorization has already measured them.
    known_sizes: Sizes | None = None
    #: The largest error at which the factor is kept. Profiles are told only of such errors.
    accepted: float = -1

    @cached_property
    def sizes(self) -> Sizes:
        """log2 of ‖K‖, and the scaling that gives K a unit diagonal if there is one."""
        return self.known_sizes or audit.measure_sizes(self.half)

    @property
    def log_norm(self) -> float:
        return self.sizes.log_norm

    @property
    def scaling(self) -> DiagonalScaling | None:
        return self.sizes.scaling

    @cached_property
    def plain(self) -> Audit:
        """‖LLᵀ − K‖ / ‖K‖."""
        return audit.probe_error(self.half, self.lower, self.log_norm, self.accepted)

    @cached_property
    def in_units(self) -> Audit:
        """The same error, once K is scaled to a unit diagonal."""
        if self.scaling is None or self.scaling.least_share > _NEARLY_EVEN:
            return self.plain
        return audit.probe_error_in_units(self.half, self.lower, self.scaling)

    @property
    def likelihood(self) -> float:
        """The error of the log-likelihood of data that fit the model."""
        return math.hypot(*self.parts)

    def spoils_likelihood(self, misfit: float = 1.0) -> bool:
        """Whether `misfit` times `likelihood` is past the limit."""
        limit = LIKELIHOOD_LIMIT / misfit
        if self._nugget_keeps_within(limit):
            return False
        return not self.likelihood <= limit

    def _nugget_keeps_within(self, limit: float) -> bool:
        """Whether ‖K⁻¹‖₂ ≤ 1 / nugget shows that the error is within `limit`, without a solve."""
        nugget = self.origin.nugget
        if nugget is None or not nugget.least_variance or self.origin.error is None:
            return False
        factorization = self.plain.error * 2.0 ** min(self.log_norm, 1023)
        error = MARGIN * math.hypot(self.origin.error.absolute, factorization)
        # A smaller pivot shows that the kernel is indefinite, so that the nugget bounds nothing.
        least_pivot = math.sqrt(_LEAST_PIVOT * nugget.least_variance)
        is_semidefinite = self.diagonal.min(initial=np.inf) >= least_pivot
        return bool(is_semidefinite and error <= limit * nugget.least_variance)

    @cached_property
    def parts(self) -> Parts:
        """The errors of a log-likelihood from storing K, and from factoring it."""
        is_exact = self.origin.error is None and not self.lower.table.tol
        if is_exact or not self.diagonal.size:
            return Parts(0.0, 0.0)
        residual = self._sample_residual()
        loss = self._sample_storage_loss()
        if loss is None:
            [factorization] = self._whitened_norms([residual])
            storage = self._bound_storage_loss()
        else:
            factorization, storage = self._whitened_norms([residual, loss])
        return Parts(MARGIN * storage, MARGIN * factorization)

    def _sample_residual(self) -> _Sample:
        """LLᵀ − K, from the audit. A few of its vectors are enough, and make the solve faster."""
        residual = self.in_units.residual
        weight = math.sqrt(residual.shape[1] / sketch.COUNT)
        return _Sample(self.in_units.units, residual[:, : sketch.COUNT] * weight)

    def _sample_storage_loss(self) -> _Sample | None:
        """The exact K less the stored one, or None if K has no sketch that can show it."""
        exact = self.origin.sketch
        if exact is None:
            return None
        with np.errstate(all="ignore"), dask.config.set(_QUIET):
            omega = sketch.vectors(0, len(exact.rows)) / exact.cols[:, None]
            stored = matvec.apply_sum([self.half, self.half.T], omega)
            lost = exact.rows[:, None] * exact.product - stored
        return _Sample(exact.cols, lost) if np.isfinite(lost).all() else None

    def _whitened_norms(self, samples: list[_Sample]) -> list[float]:
        """Estimates of ‖U·K⁻¹·Δ·U⁻¹‖ for each sample, from one solve for all of them."""
        solved = self._solve(np.hstack([sample.product for sample in samples]))
        norms = []
        with np.errstate(all="ignore"):
            for sample, x in zip(samples, np.hsplit(solved, len(samples)), strict=True):
                norms.append(float(np.exp2(log2_norm(sample.units[:, None] * x))))
        return norms

    def _bound_storage_loss(self) -> float:
        """‖Δ‖·‖K⁻¹‖₂, from the bound on Δ that K carries."""
        error = self.origin.error
        if error is None or not (error.absolute or error.relative):
            return 0.0
        # ‖K‖ itself may overflow, so its square root is used twice.
        root: float = 2.0 ** (self.log_norm / 2)
        relative = error.absolute / root / root + error.relative
        return relative * self._inverse_norm(np.array([root]))

    def _inverse_norm(self, units: Floats) -> float:
        """An estimate of ‖U·K⁻¹·U‖₂, by subspace iteration."""
        x = sketch.vectors(0, len(self.diagonal))
        with np.errstate(all="ignore"):
            for _ in range(_STEPS):
                basis = np.linalg.qr(x).Q
                x = units[:, None] * self._solve(units[:, None] * basis)
                if not np.isfinite(x).all():
                    return math.inf
        return float(np.linalg.norm(x, 2))

    def _solve(self, b: Floats) -> Floats:
        """K⁻¹·b."""
        with dask.config.set(_QUIET):
            return solve.solve(self.lower, b, transposes=(False, True))

    @cached_property
    def sufficient_tol(self) -> float:
        """A ``tol`` that is small enough for the likelihood of data that fit the model."""
        sufficient = 0.0
        if self.scaling is not None:
            inverse_norm = self._inverse_norm(np.sqrt(self.scaling.diagonal))
            sufficient = AIM / inverse_norm / 2.0**self.scaling.log_norm
        # That bound is for a K that is stored as it is. Sums and scalings may lose more.
        for tol, part in zip((self.origin.tol, self.lower.table.tol), self.parts, strict=True):
            if tol and part > AIM:
                sufficient = min(sufficient, tol * AIM / part)
        return sufficient

    def advise(self, misfit: float) -> str:
        """What to do about a spoilt likelihood."""
        sufficient = self.sufficient_tol / misfit
        if not sufficient >= FINEST_TOL:
            return "Leave out tol, or raise the nugget, as even float64 may lose that much"
        verb = "Factor it" if self.origin.error is None else "Store K and factor it"
        power_of_ten = 10.0 ** math.floor(math.log10(sufficient))
        return f"{verb} with tol={power_of_ten:.0e}"
