"""Products under ``tol`` of matrices whose tiles have low rank, against NumPy in float64.

K₁ and K₂ are exponential covariances of two ranges on the same uniform random points, so their
product is not symmetric. Tiles have the default size unless a row gives one. Errors are against the
kernels' own values, so they include the error of storing the operands.
"""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks.harness import WORKERS, Figure, Timing, fastest, held, numpy_product, speed, venue
from benchmarks.low_rank_cases import exponential, matern, ordered_points
from benchmarks.vectors import race_vectors
from dask_gemm_mp.fitting.product_operands import with_compressed_operands

N, LARGE, HUGE = 8192, 16384, 65536
TOL, STORED_TOL = 1e-8, 1e-9
#: The ranges of K₁ and K₂, by the dimension of the points.
RANGES = {2: (0.03, 0.1), 3: (0.1, 0.2)}


def _pair(n: int, dimension: int = 2, tol: float | None = None) -> Iterator[mp.MixedArray]:
    points = ordered_points(n, dimension)
    for length in RANGES[dimension]:
        yield mp.from_kernel(functools.partial(exponential, length), points, tol=tol)


def _exact(n: int, dimension: int = 2) -> list[mp.MixedArray]:
    """K₁ and K₂ in a form that is never held: each tile is made where it is multiplied."""
    x = ordered_points(n, dimension)
    return [mp.from_kernel(functools.partial(exponential, r), x, x) for r in RANGES[dimension]]


def _error(result: mp.MixedArray, *factors: mp.MixedArray) -> float:
    """The relative error of the product of any number of `factors`, by probes."""
    probes = np.random.default_rng(1).standard_normal((result.shape[1], 16))
    exact = functools.reduce(lambda x, k: k.matvec(x), reversed(factors), probes)
    return float(np.linalg.norm(result.matvec(probes) - exact) / np.linalg.norm(exact))


@contextmanager
def resident_bytes() -> Iterator[list[int]]:
    """A list that gets the memory of this process and of its children, 20 times a second."""
    done, me, sizes = threading.Event(), psutil.Process(), []

    def watch(processes: list[psutil.Process]) -> None:
        while not done.wait(0.05):
            sizes.append(sum(p.memory_info().rss for p in processes))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch, [me, *me.children(recursive=True)])
        try:
            yield sizes
        finally:
            done.set()
        watcher.result()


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
        exact = _exact(n, dimension) if stored else [a, b]
        ours = fastest(lambda: mp.gemm(a, b, tol=TOL), lambda c: _error(c, *exact), repeat)
    source = "stored at tol 1e-9" if stored else "from dense tiles"
    yield speed("factors", f"K₁K₂, {dimension}-D, n={n}, {source}", ours, peer, target)


def upper_triangle(length: float, points: Any) -> Any:
    """A peer's kernel matrix. Like ours, it is evaluated only on and above the diagonal."""
    k = np.zeros((len(points), len(points)))

    def fill(start: int) -> None:
        k[start : start + 64, start:] = exponential(
            length, points[start : start + 64], points[start:]
        )

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(fill, range(0, len(k), 64)))
    return k


def whole_job(repeat: int, n: int = LARGE) -> Iterator[Figure]:
    """K₁K₂ with the making of both matrices. The peer is not charged for their lower triangles."""
    points, product_alone = ordered_points(n, 2), _numpy(n, repeat)
    making = min(
        once(lambda: [upper_triangle(r, points) for r in RANGES[2]])[1].seconds
        for _ in range(repeat)
    )
    peer = replace(product_alone, seconds=product_alone.seconds + making)
    with venue("mp.cluster"):
        ours = fastest(
            lambda: mp.gemm(*_pair(n, tol=STORED_TOL), tol=TOL),
            lambda c: _error(c, *_exact(n)),
            repeat,
        )
    yield speed("factors", f"K₁K₂, 2-D, n={n}, from the points", ours, peer)


def symmetric(repeat: int, n: int = N) -> Iterator[Figure]:
    """Only the probes show that this result is symmetric, so the peer is NumPy's ``gemm``."""
    peer, kernel = _numpy(n, repeat), functools.partial(exponential, RANGES[2][0])
    with venue("mp.cluster"):
        a = held(mp.from_kernel(kernel, ordered_points(n, 2), chunks=256))
        b = held(2 * a)
        ours = fastest(lambda: mp.gemm(a, b, tol=TOL), lambda c: _error(c, a, b), repeat)
    yield speed("factors", f"K₁·2K₁, n={n}, from dense tiles of 256", ours, peer, 4.0)


def chain(repeat: int, n: int = LARGE) -> Iterator[Figure]:
    one = _numpy(n, repeat)
    two = replace(one, seconds=2 * one.seconds, all_seconds=[2 * t for t in one.all_seconds])
    with venue("mp.cluster"):
        (a, b), (k1, k2) = map(held, _pair(n, tol=STORED_TOL)), _exact(n)
        ours = fastest(
            lambda: mp.gemm(mp.gemm(a, b, tol=TOL), a, tol=TOL),
            lambda c: _error(c, k1, k2, k1),
            repeat,
        )
    yield speed("factors", f"K₁K₂K₁, n={n}, stored, against twice NumPy's K₁K₂", ours, two, 20.0)


def result_bytes(repeat: int, n: int = LARGE) -> Iterator[Figure]:
    """The peer compresses a far more exact product, once its tiles have been made dense."""
    with venue("mp.cluster"):
        (a, b), exact = map(held, _pair(n, tol=STORED_TOL)), _exact(n)
        ours = held(mp.gemm(a, b, tol=TOL))
        dense = mp.gemm(a, b, tol=TOL / 1000).with_precision("float64")
        later = held(dense.with_precision(tol=TOL))
        detail = {"error": _error(ours, *exact), "peer's error": _error(later, *exact)}
        shares = ours.nbytes / (8 * n**2), ours.nbytes / later.nbytes
    peers = {"float64's": 0.08, "those of compressing it afterwards": 1.25}
    for share, (peer, target) in zip(shares, peers.items(), strict=True):
        yield Figure(
            "factors", f"K₁K₂'s bytes, of {peer}, n={n}", share, None, target, detail=detail
        )


def small_results(repeat: int, n: int = 3000, tol: float = 1e-7) -> Iterator[Figure]:
    """Bytes where dense products round in float32, against compressing at a quarter of `tol`."""
    x, y = ordered_points(n), ordered_points(2 * n // 3)
    for kernel, stored in itertools.product((exponential, matern), (None, tol)):
        a, b, c = (
            held(mp.from_kernel(functools.partial(kernel, length), *points, chunks=256, tol=stored))
            for length, points in [(0.1, [x]), (0.2, [x]), (0.1, [x, y])]
        )
        for name, factors in {
            "rectangular": (a, c),
            "symmetric": (a, a),
            "chain": (a, b, c),
        }.items():
            ours = held(functools.reduce(functools.partial(mp.gemm, tol=tol), factors))
            exact = functools.reduce(np.matmul, [k.compute() for k in factors])
            if name == "symmetric":
                exact = (exact + exact.T) / 2
            share = ours.nbytes / mp.asarray(exact, 256, tol=tol / 4).nbytes
            source = "stored" if stored else "dense"
            title = f"Bytes of compressing afterwards, {name}, {kernel.__name__}, {source}, n={n}"
            yield Figure(
                "factors", title, share, at_most=1.3, detail={"error": _error(ours, *factors)}
            )


def from_points(repeat: int, n: int = HUGE) -> Iterator[Figure]:
    """The peak of the resident memory of all processes together. It runs once."""
    with venue("mp.cluster"), resident_bytes() as sizes:
        product, timing = once(lambda: held(mp.gemm(*_pair(n, tol=STORED_TOL), tol=TOL)))
        timing.error, detail = _error(product, *_exact(n)), {"result, GB": product.nbytes / 1e9}
    title = f"GB for K₁K₂ from the points, n={n}"
    yield Figure("factors", title, max(sizes) / 1e9, at_most=8.0, ours=timing, detail=detail)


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

    step = mock.patch("dask_gemm_mp.array.matmul.with_compressed_operands", timed)
    with venue("mp.cluster"), step:
        a, b = (held(mp.standard_normal((n, n), seed=seed)) for seed in (0, 1))
        ours = fastest(
            lambda: mp.gemm(a, b, tol=TOL), lambda c: mp.testing.relative_error(c, a, b), repeat
        )
    share = looks[ours.all_seconds.index(ours.seconds)] / ours.seconds
    title = f"Finding that normal data does not compress, share, n={n}"
    yield Figure("factors", title, share, at_most=0.02, ours=ours)
