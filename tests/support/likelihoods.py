"""Seeded Gaussian likelihoods against SciPy: `python -m support.likelihoods START COUNT`."""

import re
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp

SHAPES = {
    "exponential": lambda r: np.exp(-r),
    "matern": lambda r: (1 + r) * np.exp(-r),
    "squared exponential": lambda r: np.exp(-r * r / 2),
    "rational": lambda r: 1 / (1 + r * r),
}


def points(n, dimensions=2):
    x = np.random.default_rng(n).random((n, dimensions))
    return x[mp.spatial_order(x)]


def kernel(shape, length, constant=0.0):
    return lambda a, b: SHAPES[shape](cdist(a, b) / length) + constant


class Outcome(NamedTuple):
    error: float  #: That of the log-likelihood, against SciPy's.
    estimate: float
    warning: str | None

    @property
    def advised(self):
        found = re.search(r"with tol=(\S+)", self.warning)
        return found and float(found[1])


def outcome(factor, exact, seed=0):
    """How `factor` does on data that are drawn from the covariance `exact`."""
    lower = scipy.linalg.cholesky(exact, lower=True)
    y = lower @ np.random.default_rng(seed).standard_normal(len(exact))
    z = scipy.linalg.solve_triangular(lower, y, lower=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mp.AccuracyWarning)
        ours = y @ factor.solve(y) + factor.logdet()
    error = abs(ours - z @ z - 2 * np.log(lower.diagonal()).sum()) / 2
    return Outcome(error, factor.likelihood_error, str(caught[0].message) if caught else None)


def case(seed):
    """The exact matrix, how it is made, a function that makes it for a tol, and a tol."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    n, chunks = int(rng.integers(250, 520)), pick(100, 128, 170)
    x = rng.random((n, pick(1, 2, 2, 3)))
    spread = pick("even", "even", "clustered", "repeated")
    if spread != "even":
        x = x[rng.integers(n // pick(2, 30), size=n)] + 1e-3 * x * (spread == "clustered")
    x = x[mp.spatial_order(x)] + pick(0, 0, 1e6)
    f = kernel(pick(*SHAPES), pick(0.02, 0.1, 0.3, 2), pick(0, 0, 0, 1e2, 1e4))
    noise = np.full(n, 10.0 ** pick(-8, -6, -4, -2, -2, 0, 4))
    if (uneven := pick(None, None, "few", "all")) == "few":
        noise[rng.integers(n, size=3)] = pick(1e4, 1e8, 1e12)
    elif uneven:
        noise *= 10 ** rng.uniform(0, pick(2, 8), n)
    s, exact = 10 ** rng.uniform(-3, 3, n), f(x, x) + np.diag(noise)

    def plain(tol, **options):
        return mp.from_kernel(f, x, chunks=chunks, tol=tol, **options)

    def summed(tol):
        return plain(tol) + np.diag(noise)

    ways = {
        "nugget": (exact, lambda tol: plain(tol, nugget=noise)),
        "sum": (exact, summed),
        "two kernels": (exact, lambda tol: 0.3 * plain(tol) + 0.7 * plain(tol) + np.diag(noise)),
        "asarray": (exact, lambda tol: mp.asarray(exact, chunks, tol=tol)),
        "units": (exact * np.outer(s, s), lambda t: mp.asarray(exact * np.outer(s, s), tol=t)),
        "scaled": (exact * np.outer(s, s), lambda tol: summed(tol) * s * s[:, None]),
        "slice": (exact[30:-9, 30:-9], lambda tol: summed(tol)[30:-9, 30:-9]),
    }
    way = pick("nugget", "nugget", *ways)
    return ways[way][0], way, ways[way][1], pick(1e-4, 1e-6, 1e-8, 1e-8, 1e-10)


def check(seed):
    """Assert that a case is within 0.01 or warns with good advice, and say how it ended."""
    exact, way, make, tol = case(seed)
    units = np.sqrt(exact.diagonal())
    correlation = exact / np.outer(units, units)
    # Beyond this, float64 itself may lose 0.01, and so may SciPy.
    easy = np.linalg.eigvalsh(correlation)[0] > 1e-12 * np.linalg.norm(correlation)
    try:
        found = outcome(mp.linalg.cholesky(make(tol)), exact, seed)
    except np.linalg.LinAlgError:
        assert way != "nugget" or not easy, "a nugget did not keep K positive definite"
        return "refused"
    if found.warning is None:
        assert found.error <= 0.01 or not easy, found
        assert found.estimate <= 0.01, found
        return "right" if found.error <= 0.01 else "beyond float64"
    assert way != "nugget" or not easy, f"a nugget did not tighten tol enough: {found}"
    again = outcome(mp.linalg.cholesky(make(found.advised)), exact, seed)
    assert again.warning is None, (found, again)
    assert again.error <= 0.01 or not easy, (found, again)
    return "warned" if found.error > 0.01 else "warned, though right"


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    ends = Counter()
    for seed in range(start, start + count):
        try:
            ends[check(seed)] += 1
        except AssertionError as error:
            ends["FAILED"] += 1
            print(seed, *case(seed)[1::2], error, flush=True)
    print(dict(ends))
    sys.exit("FAILED" in ends)
