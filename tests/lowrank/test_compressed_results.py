"""Compressed results in plans, stores and the command line, and when a worker is lost."""

import tracemalloc

import dask
import numpy as np
import pytest
from click.testing import CliRunner

import dask_gemm_mp as mp
from dask_gemm_mp.cli import main
from support import error, stock_cluster
from support.midway import ROUNDS, kill, stalling, until

TOL = 1e-8


def covariances(n, chunks):
    """Two matrices on a line, whose product has dense tiles, factors and zero tiles."""
    x = np.linspace(0, 1, n)
    return [
        mp.from_kernel(
            lambda p, q, r=r: np.exp(-np.abs(p[:, None] - q) / r), x, chunks=chunks, tol=TOL / 10
        ).persist()
        for r in (0.01, 0.02)
    ]


def assert_compressed(C, share):
    assert "zero" in C.precision.shares
    assert 0 < C.ranks.max() < 10
    assert C.nbytes < share * 8 * C.size


def test_a_plan_says_that_the_bytes_of_its_result_are_a_bound():
    A, B = covariances(512, 64)
    plan, C = mp.plan(A, B, tol=TOL), mp.gemm(A, B, tol=TOL)
    assert plan.precision == C.precision
    for shown in (repr(plan), plan._repr_html_()):
        assert f"at most {dask.utils.format_bytes(C.nbytes)}" in shown
    assert "at most" not in repr(mp.plan(A, B, precision="S"))
    assert_compressed(C := C.persist(), 0.3)
    assert "left factors" in repr(mp.plan(C, A, tol=TOL))


@pytest.mark.slow
def test_a_result_larger_than_memory_streams_to_a_store(monkeypatch, tmp_path):
    n, memory = 2048, 16 * 10**6
    monkeypatch.setattr("dask_gemm_mp.runtime.workers.MEMORY_LIMIT", memory)
    A, B = covariances(n, 128)
    assert "out of core" in repr(mp.plan(A, B, tol=TOL))
    C = mp.gemm(A, B, tol=TOL)
    assert C.nbytes > memory
    tracemalloc.start()
    try:
        mp.save(tmp_path / "C", C)
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()
    assert_compressed(loaded := mp.load(tmp_path / "C"), 0.1)
    assert sum(x.stat().st_size for x in tmp_path.rglob("c.*")) < 1.01 * loaded.nbytes
    assert mp.testing.relative_error(loaded, A, B) < TOL


def test_the_command_line_stores_and_describes_factors(client, tmp_path):
    A, B = covariances(512, 64)
    a, b, c = (str(tmp_path / f"{name}.zarr") for name in "ABC")
    mp.save(a, A)
    mp.save(b, B)
    line = f"multiply {a} {b} -o {c} --tol {TOL} --scheduler {client.scheduler.address}"
    done = CliRunner().invoke(main, line.split())
    assert done.exit_code == 0, done.output
    assert_compressed(C := mp.load(c), 0.3)
    assert error(C, A.compute() @ B.compute()) < TOL
    for output in (done.output, CliRunner().invoke(main, ["info", c]).output):
        assert f"{(C.ranks > 0).sum()} of 64 tiles, rank " in output


@pytest.mark.slow
def test_ranks_and_bits_survive_the_loss_of_a_worker():
    with stock_cluster(2) as client, dask.config.set({"gemm-mp.block-side": 128}):
        A, B = covariances(512, 64)
        lazy = mp.gemm(A, B, tol=TOL)
        peaceful = lazy.persist()
        assert_compressed(peaceful, 0.3)
        ranks, values = peaceful.ranks, peaceful.compute()
        del peaceful
        until(
            lambda: not any(k[0].startswith("gemm") for k in list(client.cluster.scheduler.tasks))
        )
        with stalling(client, ROUNDS, 1) as stalled:
            running = lazy.persist()
            until(stalled)
            kill(client, stalled()[0])
            assert "at most" in repr(running)
        np.testing.assert_array_equal(running.ranks, ranks)
        np.testing.assert_array_equal(running.compute(), values)
        assert error(values, A.compute() @ B.compute()) < TOL
