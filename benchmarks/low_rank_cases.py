"""The low-rank cases that `earlier` times. They use public names alone, so any release runs them.

As a script, it starts a cluster and reads a case from each line of its input. It runs that once,
and prints the seconds and the error as JSON.
"""

from __future__ import annotations

import functools
import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from distributed import wait
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp

#: A case as (the work to time, the error of what it returns).
Case = tuple[Callable[[], Any], Callable[[Any], float]]


def exponential(length: float, x: Any, y: Any) -> Any:
    values = cdist(x, y)
    values *= -1 / length
    return np.exp(values, out=values)


def matern(length: float, x: Any, y: Any) -> Any:
    """The Matérn kernel with ν = 3/2."""
    negated = cdist(x, y)
    negated *= -(3**0.5) / length
    values = np.exp(negated)
    values *= np.subtract(1, negated, out=negated)
    return values


def squared_exponential(length: float, x: Any, y: Any) -> Any:
    values = cdist(x, y, "sqeuclidean")
    values *= -0.5 / length**2
    return np.exp(values, out=values)


#: Each kernel with its ν as a Matérn kernel.
KERNELS = {
    "exponential": (exponential, 0.5),
    "Matérn 3/2": (matern, 1.5),
    "squared exponential": (squared_exponential, np.inf),
}


def ordered_points(n: int, dimension: int = 2) -> Any:
    points = np.random.default_rng(0).uniform(size=(n, dimension))
    return points[mp.spatial_order(points)]


def measurements(n: int, nu: float = 1.5) -> tuple[Any, Any, Any]:
    """Points, a sum of random waves from a Matérn kernel's spectrum there, and that with noise."""
    length, noise, count = 0.1, 0.01, 4000
    rng = np.random.default_rng(0)
    frequencies = rng.standard_normal((count, 2))
    if nu < np.inf:
        frequencies /= np.sqrt(rng.chisquare(2 * nu, (count, 1)) / (2 * nu))
    phases = rng.uniform(0, 2 * np.pi, count)
    x = rng.random((n, 2))
    waves = (np.cos(x @ f / length + phase) for f, phase in zip(frequencies, phases, strict=True))
    field = np.sqrt(2 / count) * sum(waves)
    return x, field, field + np.sqrt(noise) * rng.standard_normal(n)


def _held(matrix: Any) -> Any:
    matrix = matrix.persist()
    wait(matrix)
    return matrix


def _relative_error(found: Any, exact: Any) -> float:
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def _product(n: int, stored_tol: float | None, name: str) -> Case:
    x = ordered_points(n)
    kernels = [functools.partial(KERNELS[name][0], length) for length in (0.03, 0.1)]
    a, b = (_held(mp.from_kernel(kernel, x, tol=stored_tol)) for kernel in kernels)
    first, second = (mp.from_kernel(kernel, x, x) for kernel in kernels)
    probes = np.random.default_rng(1).standard_normal((n, 16))
    exact = first.matvec(second.matvec(probes))
    return (
        lambda: _held(mp.gemm(a, b, tol=1e-8)),
        lambda product: _relative_error(product.matvec(probes), exact),
    )


def _logdet(n: int, name: str) -> Case:
    x = ordered_points(n)
    kernel = functools.partial(KERNELS[name][0], 0.1)
    probes = np.random.default_rng(1).standard_normal((n, 16))
    exact = mp.from_kernel(kernel, x, x).matvec(probes) + 0.01 * probes

    def run() -> Any:
        matrix = mp.from_kernel(kernel, x[mp.spatial_order(x)], nugget=0.01, tol=1e-8)
        factor = mp.linalg.cholesky(matrix, tol=1e-8)
        factor.logdet()
        return factor.L

    return run, lambda lower: _relative_error(lower.matvec(lower.T.matvec(probes)), exact)


def _fit(n: int, name: str) -> Case:
    """Its error is minus the log-likelihood, as the best one is not known."""
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    from dask_gemm_mp.gaussian_process import GaussianProcessRegressor

    _, nu = KERNELS[name]
    x, _, y = measurements(n, nu)
    start = ConstantKernel() * Matern(nu=nu) + WhiteKernel()
    return (
        lambda: GaussianProcessRegressor(start).fit(x, y),
        lambda model: -model.log_marginal_likelihood_value_,
    )


CASES: dict[str, Callable[[str], Case]] = {
    "K₁K₂ stored, n=16384": functools.partial(_product, 16384, 1e-9),
    "From points to log-determinant, n=16384": functools.partial(_logdet, 16384),
    "K₁K₂ from dense tiles, n=8192": functools.partial(_product, 8192, None),
    "A whole fit, n=8192": functools.partial(_fit, 8192),
}


def _serve() -> None:
    prepare = functools.lru_cache(maxsize=1)(lambda case, kernel: CASES[case](kernel))
    with mp.cluster(2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        for line in sys.stdin:
            run, measure = prepare(*json.loads(line))
            start = time.perf_counter()
            result = run()
            seconds = time.perf_counter() - start
            error = measure(result)
            # The workers must have dropped the result, or they would serve the next run from it.
            del result
            gc.collect()
            time.sleep(0.3)
            print(json.dumps([seconds, error]), flush=True)


if __name__ == "__main__":
    _serve()
