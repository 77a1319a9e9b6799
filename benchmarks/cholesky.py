"""Cholesky factorizations of an exponential covariance on uniform random 2-D points.

Each error is ‖LLᵀ − K‖ / ‖K‖ by probes, against the kernel's own values. The log-determinant's
relative error is against SciPy's. Peers use both cores, and evaluate only one triangle of K.
The cases and their peers take turns, and each runs equally often.
"""

from __future__ import annotations

import functools
import json
import math
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import dask.array as da
import numpy as np
import scipy.linalg
from distributed import futures_of
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks.factors import once, resident_bytes, upper_triangle
from benchmarks.harness import WORKERS, Figure, Timing, forget, held, speed, venue
from benchmarks.low_rank_cases import exponential, ordered_points

RANGE, NUGGET, TOL = 0.1, 0.01, 1e-8
KERNEL = functools.partial(exponential, RANGE)
#: Debian's python3-openturns has HMatrix, and the wheel does not.
SYSTEM_PYTHON = "/usr/bin/python3"


def _lower_triangle(points: Any) -> Any:
    """K in Fortran's order, which LAPACK factors in place."""
    k = upper_triangle(RANGE, points)
    k[np.diag_indices(len(k))] += NUGGET
    return k.T


class _Run(NamedTuple):
    timing: Timing
    logdet: float


class _Problem:
    """K, and one run of each way to factor it."""

    def __init__(self, n: int) -> None:
        self.points = ordered_points(n, 2)
        self.probes = np.random.default_rng(1).standard_normal((n, 8))
        self.exact = self.times_k(self.probes)

    def times_k(self, x: Any) -> Any:
        return scipy.linalg.blas.dsymm(1.0, _lower_triangle(self.points), x, lower=True)

    def residual(self, product: Any) -> float:
        return float(np.linalg.norm(product - self.exact) / np.linalg.norm(self.exact))

    def scipy(self, factor: Callable[[Any], Any]) -> tuple[_Run, _Run]:
        """The factorization alone, and with the making of K."""
        k, assembly = once(lambda: _lower_triangle(self.points))
        with threadpool_limits(WORKERS):
            lower, timing = once(lambda: factor(k))
        times_l = functools.partial(scipy.linalg.blas.dtrmm, 1.0, lower, lower=True)
        timing.error = self.residual(times_l(times_l(self.probes, trans_a=True)))
        logdet = 2 * np.log(lower.diagonal()).sum()
        whole = replace(timing, seconds=assembly.seconds + timing.seconds)
        forget(set())
        return _Run(timing, logdet), _Run(whole, logdet)

    def ours(self, run: Callable[[], Any], error: Callable[[Any], float] | None = None) -> _Run:
        with mp.profile() as profile:
            factor = run()
            logdet = factor.logdet()
        lower, times = factor.L, {"kernels": profile.kernel_time}
        times["conversions"] = profile.conversion_time
        off = error(factor) if error else self.residual(lower.matvec(lower.T.matvec(self.probes)))
        keys = {future.key for future in futures_of(lower)}
        del factor, lower
        forget(keys)
        return _Run(Timing(profile.wall_time, off, profile.bytes_moved, [], times), logdet)

    def dask_array(self, k: da.Array) -> _Run:
        lower, timing = once(lambda: held(da.linalg.cholesky(k, lower=True)))
        timing.error = self.residual((lower @ (lower.T @ self.probes)).compute())
        logdet = 2 * np.log(da.diagonal(lower).compute()).sum()
        keys = {future.key for future in futures_of(lower)}
        del lower
        forget(keys)
        return _Run(timing, logdet)

    def figure(self, name: str, ours: _Run, peer: _Run, target: float | None) -> Figure:
        figure = speed("cholesky", f"{name}, n={len(self.points)}", ours[0], peer[0], target)
        figure.detail["logdet error"] = abs(ours.logdet / peer.logdet - 1)
        return figure


def _in_turns(each_once: Callable[[], Sequence[_Run]], repeat: int) -> Iterator[_Run]:
    """The fastest run of each contender. They take turns, so that noise hits them alike."""
    for runs in zip(*[each_once() for _ in range(repeat)], strict=True):
        best = min(runs, key=lambda run: run.timing.seconds)
        best.timing.all_seconds = [run.timing.seconds for run in runs]
        yield best


def _cholesky(k: Any) -> Any:
    return scipy.linalg.cholesky(k, lower=True, overwrite_a=True, check_finite=False)


def _cho_factor(k: Any) -> Any:
    """LAPACK's potrf alone. Unlike `_cholesky` it does not write zeros to the other triangle."""
    return scipy.linalg.cho_factor(k, lower=True, overwrite_a=True, check_finite=False)[0]


def _covariance(points: Any) -> mp.MixedArray:
    return mp.from_kernel(KERNEL, points, nugget=NUGGET, tol=TOL)


def _from_points(points: Any) -> Any:
    return mp.linalg.cholesky(_covariance(points[mp.spatial_order(points)]), tol=TOL)


def _loosely(points: Any, tol: float) -> Any:
    """`_from_points` with the noise added afterwards, as a nugget would tighten a loose `tol`."""
    k = mp.from_kernel(KERNEL, points[mp.spatial_order(points)], tol=tol)
    return mp.linalg.cholesky(k + NUGGET * mp.eye(len(points), chunks=k.chunks))


def under_tol(repeat: int, n: int = 16384) -> Iterator[Figure]:
    problem = _Problem(n)

    def each_once() -> list[_Run]:
        runs = [*problem.scipy(_cholesky), problem.ours(lambda: _from_points(problem.points))]
        # K is stored for this case alone, or the one from points could find it on the workers.
        k = held(_covariance(problem.points))
        return [*runs, problem.ours(lambda: mp.linalg.cholesky(k, tol=TOL))]

    with venue("mp.cluster"):
        factor, assembly_too, whole, stored = _in_turns(each_once, repeat)
    yield problem.figure("From points to log-determinant", whole, assembly_too, 5.0)
    yield problem.figure("The factor of a stored K", stored, factor, 7.0)


def dense(repeat: int, n: int = 8192) -> Iterator[Figure]:
    problem = _Problem(n)
    with venue("mp.cluster"):
        k = held(mp.from_kernel(KERNEL, problem.points, chunks=1024, nugget=NUGGET))
        plain = held(k.to_dask())

        def each_once() -> list[_Run]:
            peers = [problem.scipy(factor)[0] for factor in (_cholesky, _cho_factor)]
            return [problem.ours(lambda: mp.linalg.cholesky(k)), *peers, problem.dask_array(plain)]

        ours, *peers = _in_turns(each_once, repeat)
        targets = {"SciPy": 0.9, "SciPy's cho_factor": None, "dask.array": 1.3}
        for peer, (name, target) in zip(peers, targets.items(), strict=True):
            yield problem.figure(f"Dense float64, against {name}", ours, peer, target)
        yield from _against_hmatrix(problem, peers[0].logdet, repeat)


def _against_hmatrix(problem: _Problem, logdet: float, repeat: int) -> Iterator[Figure]:
    """Its factor is permuted, so both errors here are ‖Kx − b‖ / ‖b‖ for a random b."""
    b, script = problem.probes[:, :1], Path(__file__).with_name("hmatrix.py")

    def residual(x: Any) -> float:
        return float(np.linalg.norm(problem.times_k(np.c_[x]) - b) / np.linalg.norm(b))

    def theirs() -> _Run:
        output = subprocess.check_output(
            [SYSTEM_PYTHON, "-I", script, str(RANGE), str(NUGGET)],
            input=json.dumps([problem.points.tolist(), b[:, 0].tolist()]).encode(),
        )
        seconds, found, x = json.loads(output)
        return _Run(Timing(seconds, residual(x), 0, [], {}), found)

    def ours(factor: Callable[..., Any], *tol: float) -> _Run:
        with warnings.catch_warnings(action="ignore", category=mp.AccuracyWarning):
            return problem.ours(
                lambda: factor(problem.points, *tol), lambda f: residual(f.solve(b))
            )

    try:
        reached = theirs().timing.error
    except (FileNotFoundError, subprocess.CalledProcessError):
        click.echo(f"OpenTURNS is skipped, as {SYSTEM_PYTHON} has no working HMatrix")
        return
    tols = [10.0**-digits for digits in range(4, 13)]
    tol = next(tol for tol in tols if ours(_loosely, tol).timing.error <= reached)
    *runs, peer = _in_turns(lambda: [ours(_from_points), ours(_loosely, tol), theirs()], repeat)
    targets = {"": None, f" at its accuracy, with tol={tol:g}": 1.0}
    for run, (case, target) in zip(runs, targets.items(), strict=True):
        figure = problem.figure(f"From points, against OpenTURNS' HMatrix{case}", run, peer, target)
        figure.detail["logdet error"] = abs(run.logdet / logdet - 1)
        figure.detail["peer's logdet error"] = abs(peer.logdet / logdet - 1)
        yield figure


def likelihood(repeat: int, n: int = 65536) -> Iterator[Figure]:
    """The peak of the resident memory of all processes together. Its error is the audit's."""
    points, y = ordered_points(n, 2), np.random.default_rng(1).standard_normal(n)
    with venue("mp.cluster"), resident_bytes() as sizes:
        start, factor = time.perf_counter(), mp.linalg.cholesky(_covariance(points), tol=TOL)
        z = factor.solve_triangular(y)
        value = -(z @ z + factor.logdet() + n * math.log(2 * math.pi)) / 2
        timing = Timing(time.perf_counter() - start, factor.error, 0, [], {})
        detail = {"log-likelihood": value, "factor, GB": factor.L.nbytes / 1e9}
        detail["likelihood error"] = factor.likelihood_error
    name = f"GB for a log-likelihood, n={n}"
    yield Figure("cholesky", name, max(sizes) / 1e9, at_most=4.0, ours=timing, detail=detail)
