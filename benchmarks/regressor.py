"""Whole fits of a Matérn kernel's variance, length and noise on uniform random 2-D points.

The data are a draw from such a model. Both regressors start from the kernels' defaults, on both
cores, and each runs once. The error is by how much a fit's log-likelihood is below the best one.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import sklearn.gaussian_process
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from threadpoolctl import threadpool_limits

from benchmarks.factors import once, resident_bytes
from benchmarks.harness import WORKERS, Figure, speed, venue
from benchmarks.low_rank_cases import measurements
from dask_gemm_mp.gaussian_process import GaussianProcessRegressor

START = ConstantKernel() * Matern(nu=1.5) + WhiteKernel()


def fit(n: int, target: float, repeat: int) -> Iterator[Figure]:
    """The fit with ``tol=None`` shows how much of the gain is compression, and how much is not."""
    x, _, y = measurements(n)
    with venue("mp.cluster"):
        model, ours = once(lambda: GaussianProcessRegressor(START).fit(x, y))
        dense_model, dense = once(lambda: GaussianProcessRegressor(START, tol=None).fit(x, y))
    with threadpool_limits(WORKERS):
        original = sklearn.gaussian_process.GaussianProcessRegressor(START)
        _, peer = once(lambda: original.fit(x, y))
    values = [fitted.log_marginal_likelihood_value_ for fitted in (model, dense_model, original)]
    ours.error, dense.error, peer.error = (max(values) - value for value in values)
    name = f"Fit, n={n}, to {values[0]:.3f}, against scikit-learn's to {values[2]:.3f}"
    figure = speed("regressor", name, ours, peer, target)
    figure.detail = {"log-likelihood": values[0], "peer's log-likelihood": values[2]}
    yield figure
    yield speed("regressor", f"The same fit against ours with tol=None, n={n}", ours, dense)


def memory(repeat: int, n: int = 32768, new: int = 10_000) -> Iterator[Figure]:
    """The peak resident memory of all processes. Its error is the means' against the field."""
    x, field, y = measurements(n + new)
    with venue("mp.cluster"), resident_bytes() as sizes:
        model, timing = once(
            lambda: GaussianProcessRegressor(START, verbose=True).fit(x[:n], y[:n])
        )
        (mean, deviation), later = once(lambda: model.predict(x[n:], return_std=True))
    timing.error = float(np.sqrt(np.mean((mean - field[n:]) ** 2)))
    detail = {
        "log-likelihood": model.log_marginal_likelihood_value_,
        "predicting, s": later.seconds,
        "share within 1.96 deviations": float(np.mean(abs(mean - y[n:]) < 1.96 * deviation)),
    }
    name = f"GB for a fit, n={n}, and {new} deviations in {later.seconds:.0f} s"
    yield Figure("regressor", name, max(sizes) / 1e9, at_most=4.0, ours=timing, detail=detail)
