"""Products under ``tol`` of matrices whose tiles have low rank, against NumPy in float64.

K₁ and K₂ are exponential covariances of two ranges on the same uniform random points, so their
product is not symmetric. Tiles have the default size. Errors are against the kernels' own values,
so they include the error of storing the operands.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks.harness import WORKERS, Figure, Timing, fastest, held, numpy_product, speed, venue
from benchmarks.vectors import race_vectors
from dask_gemm_mp.graph.compressing import with_compressed_operands

N, LARGE = 8192, 16384
TOL, STORED_TOL = 1e-8, 1e-9
#: The ranges of K₁ and K₂, by the dimension of the points.
RANGES = {2: (0.03, 0.1), 3: (0.1, 0.2)}
STEPS = 20


def ordered_points(n: int, dimension: int) -> Any:
    points = np.random.default_rng(0).uniform(size=(n, dimension))
    return points[mp.spatial_order(points)]


def exponential(length: float, x: Any, y: Any) -> Any:
    values = cdist(x, y)
    values *= -1 / length
    return np.exp(values, out=values)


def _pair(n: int, dimension: int = 2, tol: float | None = None) -> Iterator[mp.MixedArray]:
    points = ordered_points(n, dimension)
    for length in RANGES[dimension]:
        yield mp.from_kernel(functools.partial(exponential, length), points, tol=tol)


def once(run: Callable[[], Any]) -> tuple[Any, Timing]:
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    return result, Timing(seconds, 0.0, 0, [seconds], {})


@functools.cache
def _numpy(n: int, repeat: int) -> Timing:
    """NumPy's K₁K₂, shared by all rows of that size."""
    points = ordered_points(n, 2)
    run = numpy_product(*(exponential(r, points, points) for r in RANGES[2]))
    return fastest(run, lambda _: 0.0, repeat)


def product(n: int, dimension: int, stored: bool, target: float, repeat: int) -> Iterator[Figure]:
    """K₁K₂ from operands that are `stored` under ``tol``, or else from dense float64 tiles."""
    peer = _numpy(n, repeat)
    with venue("mp.cluster"):
        a, b = map(held, _pair(n, dimension, STORED_TOL if stored else None))
        exact = list(_pair(n, dimension)) if stored else [a, b]
        ours = fastest(
            lambda: mp.gemm(a, b, tol=TOL), lambda c: mp.testing.relative_error(c, *exact), repeat
        )
    source = "stored at tol 1e-9" if stored else "from dense tiles"
    yield speed("factors", f"K₁K₂, {dimension}-D, n={n}, {source}", ours, peer, target)


def stored_bytes(repeat: int) -> Iterator[Figure]:
    k, dense = next(_pair(N, tol=TOL)), held(next(_pair(N)))
    error = float(((k - dense).norm() / dense.norm()).compute())
    title = f"K₁'s bytes at tol 1e-8, of float64's, n={N}"
    yield Figure("factors", title, k.nbytes / dense.nbytes, at_most=0.12, detail={"error": error})


def matvec(repeat: int) -> Iterator[Figure]:
    k, points = held(next(_pair(LARGE, tol=TOL))), ordered_points(LARGE, 2)
    dense = exponential(RANGES[2][0], points, points)
    with threadpool_limits(WORKERS):
        contenders = {"numpy": (dense.dot, dense.dot), "ours": (k.matvec, dense.dot)}
        t = race_vectors(contenders, repeat, LARGE)
    yield speed("factors", f"matvec of K₁, n={LARGE}, on threads", t["ours"], t["numpy"], 3.0)


def purification(repeat: int, n: int = 2048) -> Iterator[Figure]:
    """Trace-correcting purification of a banded Hamiltonian with half of its states occupied.

    Each step is P² or 2P − P², so each of NumPy's products is a ``P @ P.T``, of one triangle.
    """
    h = np.diag(np.resize([1.0, -1.0], n)) + 0.2 * (np.eye(n, k=1) + np.eye(n, k=-1))
    start = np.eye(n) / 2 - h / 3

    def with_numpy() -> Any:
        p = start
        with threadpool_limits(WORKERS):
            for _ in range(STEPS):
                square = p @ p.T
                p = square if p.trace() > n / 2 else 2 * p - square
        return p

    def with_tol() -> Any:
        p = mp.asarray(start, tol=STORED_TOL)
        for _ in range(STEPS):
            if p.trace().compute() > n / 2:
                p = mp.gemm(p, p, tol=TOL).persist()
            else:
                p = mp.gemm(p, p, p, alpha=-1, beta=2, tol=TOL).persist()
        return p

    exact, peer = min((once(with_numpy) for _ in range(repeat)), key=lambda run: run[1].seconds)
    ours = fastest(
        with_tol, lambda p: np.linalg.norm(p.compute() - exact) / np.linalg.norm(exact), repeat
    )
    yield speed("factors", f"{STEPS} purification steps, n={n}, on threads", ours, peer, 1.5)


def incompressible(repeat: int, n: int = 4096) -> Iterator[Figure]:
    """The share of a product's time that goes on finding out that its operands do not compress.

    The step is timed in place, as it is far below the noise between two products. Its share is
    largest in the smallest products that take it, and n is near those.
    """
    looks = []

    def timed(*arguments: Any) -> Any:
        result, timing = once(lambda: with_compressed_operands(*arguments))
        looks.append(timing.seconds)
        return result

    step = mock.patch("dask_gemm_mp.linalg.gemm.with_compressed_operands", timed)
    with venue("mp.cluster"), step:
        a, b = (held(mp.standard_normal((n, n), seed=seed)) for seed in (0, 1))
        ours = fastest(
            lambda: mp.gemm(a, b, tol=TOL), lambda c: mp.testing.relative_error(c, a, b), repeat
        )
    share = looks[ours.all_seconds.index(ours.seconds)] / ours.seconds
    title = f"Finding that normal data does not compress, share, n={n}"
    yield Figure("factors", title, share, at_most=0.02, ours=ours)
