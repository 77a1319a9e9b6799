"""A Cholesky factorization that does not fit in memory spills, or says what it needs."""

import os

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.cholesky import graph, stuck_workers
from dask_gemm_mp.runtime import workers
from support import error, normal, stock_cluster
from support.midway import until

cholesky = mp.linalg.cholesky


def covariance(n, **options):
    x = np.random.default_rng(0).random((n, 2))
    x = x[mp.spatial_order(x)]
    return mp.from_kernel(lambda a, b: np.exp(-10 * cdist(a, b)), x, nugget=0.01, **options)


@pytest.fixture
def spare(monkeypatch):
    """Sets the bytes that plans may use on each worker."""
    return lambda nbytes: monkeypatch.setattr(Machine, "spare_memory", nbytes)


@pytest.mark.slow
def test_a_factor_larger_than_memory_spills(monkeypatch):
    """K's half and L take 2 × 157 MB, and two workers of 400 MB can spare 120 MB each."""
    with stock_cluster(2, memory_limit="400MB", silence_logs=50) as client:
        pids, n = client.run(os.getpid), 6144
        with pytest.raises(MemoryError, match=r"300\.00 MiB.*114\.44 MiB.*381\.47 MiB.*chunks=128"):
            cholesky(covariance(18432))
        with pytest.raises(MemoryError, match=r"order 24,576 .*80\.00 MiB.*38\.15 MiB.*chunks=256"):
            cholesky(covariance(24576), tol=1e-8)
        u = normal(n) / np.sqrt(n)
        k = mp.from_function(lambda i, j: np.outer(u[i], u[j]), (n, n), 256) + mp.eye(n, chunks=256)
        factor = cholesky(k)
        assert factor.logdet() == pytest.approx(np.log1p(u @ u), abs=1e-10)
        assert error(factor.solve(u), u / (1 + u @ u)) < 1e-13
        assert all(client.run(lambda dask_worker: len(dask_worker.data.disk)).values())
        assert client.run(os.getpid) == pids

        def fill(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = 0.01

        client.run(fill)
        until(lambda: not client.cluster.scheduler.running)
        monkeypatch.setattr(stuck_workers, "_PATIENCE", 0.2)
        with pytest.raises(MemoryError, match=r"stays paused at .* of its 381\.47 MiB"):
            cholesky(covariance(100))


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_bands_give_the_same_factor(client, spare, monkeypatch, tol):
    k, b = covariance(800, chunks=80).persist(), normal(800)
    lower, counts, factor = np.linalg.cholesky(k.compute()), [], graph.factor
    monkeypatch.setattr(
        graph,
        "factor",
        lambda half, *rest: counts.append(len(half.layout.rows.groups)) or factor(half, *rest),
    )
    spare(3 * 10**6)
    found = cholesky(k, tol=tol)
    assert 4 < counts[0] < 10
    assert error(found.L, lower) < (1e-6 if tol else 1e-13)
    assert error(k.matvec(found.solve(b)), b) < (1e-4 if tol else 1e-11)


@pytest.mark.parametrize(
    ("tol", "rows"), [(None, {(0, 3, 4, 7), (1, 2, 5, 6)}), (1e-6, {(0, 2, 4, 6), (1, 3, 5, 7)})]
)
def test_dense_rows_go_back_and_forth_and_compressed_ones_in_turn(client, monkeypatch, tol, rows):
    bands, factor = [], graph.factor
    monkeypatch.setattr(
        graph,
        "factor",
        lambda half, *rest: bands.append(half.layout.rows.groups) or factor(half, *rest),
    )
    k = covariance(1024, chunks=128, tol=tol)
    lower = cholesky(k, grid=(2, 1)).L.compute()
    assert set(bands[0]) == rows
    assert error(lower @ lower.T, k.compute()) < (tol or 1e-14)


def test_a_factor_that_outgrows_its_plan_ends(client, spare):
    """K is an arrow, with zero tiles where L has dense ones."""
    k = 30 * np.eye(1000)
    k[100:, :100] = normal(900, 100) / 3
    spare(2 * 10**6)
    with pytest.raises(MemoryError, match=r"outgrown.* reads \d+.* room for 742\.19 KiB"):
        cholesky(mp.asarray(k, 100, tol=1e-12), tol=1e-12)


def test_without_a_cluster_all_must_fit(monkeypatch, no_compute):
    monkeypatch.setattr(workers, "MEMORY_LIMIT", 4 * 10**9)
    with pytest.raises(MemoryError, match=r"order 200,000 .* needs 30\d\.\d+ GiB.*a cluster"):
        cholesky(mp.standard_normal((200_000, 200_000)))


def test_without_a_cluster_ranks_must_fit_too(spare):
    k = covariance(1200, chunks=100)
    spare(9 * 10**6)
    assert cholesky(k, tol=1e-2).error <= 1e-2
    with pytest.raises(MemoryError, match="outgrown its plan"):
        cholesky(k, tol=1e-13)
