"""Purification of a banded matrix under ``tol``, against SciPy's CSR with a threshold.

This is the trace-correcting scheme: each step is P² or 2P − P², until P projects on the lower half
of a Hamiltonian's states. Both sides start from one sparse matrix. Tiles have the default size.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import dask_gemm_mp as mp
from benchmarks.harness import Figure, Timing, numpy_product, speed

N, STEPS = 8192, 20
TOL, STORED_TOL = 1e-8, 1e-9
#: CSR gets the first, and so the fastest, of these thresholds that makes it as accurate as we are.
THRESHOLDS = np.logspace(-6, -14, 17)
#: With this threshold CSR drops nothing that float64 would notice, and so gives the reference.
NEGLIGIBLE = 1e-20


def first_guess(n: int) -> Any:
    diagonals = [np.full(n - 1, 0.2), np.resize([1.0, -1.0], n), np.full(n - 1, 0.2)]
    hamiltonian = scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1])
    return (scipy.sparse.eye_array(n) / 2 - hamiltonian / 3).tocsr()


def with_csr(p: Any, threshold: float) -> Any:
    for _ in range(STEPS):
        p = p @ p if p.trace() > p.shape[0] / 2 else 2 * p - p @ p
        p.data[abs(p.data) < threshold] = 0
        p.eliminate_zeros()
    return p


def with_tol(start: Any) -> Any:
    p = mp.asarray(start, tol=STORED_TOL)
    for _ in range(STEPS):
        if p.trace().compute() > p.shape[0] / 2:
            p = mp.gemm(p, p, tol=TOL).persist()
        else:
            p = mp.gemm(p, p, p, alpha=-1, beta=2, tol=TOL).persist()
    return p


def purification(repeat: int, n: int = N) -> Iterator[Figure]:
    """Dense NumPy would take minutes, so one step of it is timed, to show that CSR is faster."""
    start = first_guess(n)
    exact = with_csr(start, NEGLIGIBLE)

    def error(p: Any) -> float:
        values = scipy.sparse.csr_array(p.compute() if isinstance(p, mp.MixedArray) else p)
        return float(scipy.sparse.linalg.norm(values - exact) / scipy.sparse.linalg.norm(exact))

    reached = error(with_tol(start))
    close = (t for t in THRESHOLDS if error(with_csr(start, t)) <= reached)
    threshold = float(next(close, THRESHOLDS[-1]))
    runs = partial(with_tol, start), partial(with_csr, start, threshold)
    seconds = np.array([[timeit(run, number=1) for run in runs] for _ in range(repeat)]).T.tolist()
    ours = Timing(min(seconds[0]), reached, 0, seconds[0], {})
    peer = Timing(min(seconds[1]), error(with_csr(start, threshold)), 0, seconds[1], {})
    dense = start.toarray()
    step = timeit(numpy_product(dense, dense.T), number=1)
    figure = speed("factors", f"{STEPS} purification steps, n={n}, against CSR", ours, peer, 1.5)
    figure.detail.update({"threshold": threshold, "seconds for one step of NumPy": step})
    yield figure
