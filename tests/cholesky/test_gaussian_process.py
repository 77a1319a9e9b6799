"""Gaussian processes, from points to predictions, against scikit-learn."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

import dask_gemm_mp as mp

N, CHUNKS, NUGGET = 509, 170, 1e-2  # N is prime.
KERNELS = {
    "exponential": 2.0 * Matern(0.3, nu=0.5),
    "matern": 2.0 * Matern(0.5, nu=2.5),
    "squared_exponential": 2.0 * RBF(0.3),
}
#: The error allowed in a log-likelihood at tol=1e-10: about ten times each kernel's own in 2-D.
LIMITS = {"exponential": 3e-8, "matern": 1e-5, "squared_exponential": 3e-5}


class Fit(NamedTuple):
    log_likelihood: float
    mean: np.ndarray
    variance: np.ndarray


@functools.cache
def observations(dimensions):
    """Points in no order, of which 40 occur twice, their noisy values, and points to predict at."""
    rng = np.random.default_rng(dimensions)
    x = rng.random((N - 40, dimensions))
    x = rng.permutation(np.concatenate([x, x[:40]]))
    y = np.sin(5 * x).sum(1) + np.sqrt(NUGGET) * rng.standard_normal(N)
    return x, y, np.concatenate([x[:7], rng.uniform(-0.2, 1.2, (60, dimensions))])


@functools.cache
def reference(name, dimensions):
    x, y, new = observations(dimensions)
    model = GaussianProcessRegressor(KERNELS[name], alpha=NUGGET, optimizer=None).fit(x, y)
    mean, deviation = model.predict(new, return_std=True)
    return Fit(model.log_marginal_likelihood_value_, mean, deviation**2)


def fitted(kernel, x, y, new, tol):
    """The steps of the example in docs/cholesky.md, and the factor that they made."""
    factor = mp.linalg.cholesky(mp.from_kernel(kernel, x, chunks=CHUNKS, nugget=NUGGET, tol=tol))
    weights, cross = factor.solve(y), mp.from_kernel(kernel, x, new, chunks=CHUNKS)
    log_likelihood = -(y @ weights + factor.logdet() + N * np.log(2 * np.pi)) / 2
    explained = (factor.solve_triangular(cross.to_dask()) ** 2).sum(axis=0).compute()
    return Fit(log_likelihood, cross.rmatvec(weights), kernel.diag(new) - explained), factor


def assert_within_the_manuals_bounds(found, name, dimensions, tol):
    (x, y, new), kernel = observations(dimensions), KERNELS[name]
    exact, k = reference(name, dimensions), kernel(x) + NUGGET * np.eye(N)
    # Storing K and factoring it may each spend tol. Without one, there is only rounding.
    eta = 2 * (tol or np.finfo(float).eps) * np.linalg.norm(k) / NUGGET
    q, prior = y @ np.linalg.solve(k, y), kernel.diag(new).max()
    assert abs(found.log_likelihood - exact.log_likelihood) <= eta * (np.sqrt(N) + q) / 2
    np.testing.assert_allclose(found.mean, exact.mean, rtol=0, atol=eta * np.sqrt(q * prior))
    np.testing.assert_allclose(found.variance, exact.variance, rtol=0, atol=eta * prior)


@pytest.mark.parametrize("tol", [None, 1e-10])
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("name", KERNELS)
def test_likelihood_mean_and_variance(name, dimensions, tol):
    x, y, new = observations(dimensions)
    order = mp.spatial_order(x)
    found, factor = fitted(KERNELS[name], x[order], y[order], new, tol)
    assert_within_the_manuals_bounds(found, name, dimensions, tol)
    limit = LIMITS[name] if tol else 1e-9
    assert found.log_likelihood == pytest.approx(reference(name, dimensions)[0], abs=limit)
    if tol and dimensions == 2:
        assert (factor.L.ranks > 0).any()


def test_points_need_not_be_in_spatial_order():
    found, _ = fitted(KERNELS["matern"], *observations(2), 1e-10)
    assert_within_the_manuals_bounds(found, "matern", 2, 1e-10)


def test_a_cheap_factor_gives_the_exact_mean_with_rtol():
    (x, y, new), kernel = observations(2), KERNELS["exponential"]
    order, exact = mp.spatial_order(x), reference("exponential", 2).mean
    k = mp.from_kernel(kernel, x[order], chunks=CHUNKS, nugget=NUGGET)
    factor, cross = mp.linalg.cholesky(k, tol=1e-4), kernel(new, x[order])
    assert np.abs(cross @ factor.solve(y[order]) - exact).max() > 1e-5
    assert np.abs(cross @ factor.solve(y[order], rtol=1e-12) - exact).max() < 1e-9


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_repeated_points_need_a_nugget(tol):
    x = observations(2)[0]
    k = mp.from_kernel(KERNELS["exponential"], x[mp.spatial_order(x)], chunks=CHUNKS, tol=tol)
    with pytest.raises(np.linalg.LinAlgError, match=r"nugget.*repeated points"):
        mp.linalg.cholesky(k)
