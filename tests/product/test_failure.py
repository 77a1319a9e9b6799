"""Workers that die or join, and products larger than memory."""

import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import KilledWorker, Status, futures_of, wait

import dask_gemm_mp as mp
from support import normal, stock_cluster
from support.midway import ROUNDS, forking, kill, stalling, until

pytestmark = pytest.mark.slow


def test_the_bits_survive_any_change_of_workers():
    with stock_cluster(3) as client, dask.config.set({"gemm-mp.block-side": 32}):
        cluster = client.cluster
        a, b = (mp.standard_normal((384, 384), 32, "50D:50S", seed=s) for s in (0, 1))
        product = mp.gemm(a, b, precision="50D:50S", grid=(2, 3))
        expected = product.compute()
        assert mp.testing.relative_error(product, a, b) < 1e-6

        def grow(_):
            cluster.scale(4)
            client.wait_for_workers(4, 60)

        for change in (lambda address: kill(client, address), grow):
            until(lambda: not cluster.scheduler.tasks)
            client.wait_for_workers(3, 60)  # A nanny replaces the worker that was killed.
            with stalling(client, ROUNDS, 2) as stalled:
                running = product.persist()
                until(stalled)
                change(stalled()[0])
                assert not all(future.done() for future in futures_of(running))
            np.testing.assert_array_equal(running.compute(), expected)
            del running

        cluster.scale(1)  # The graph names workers that are gone before it is submitted.
        until(lambda: len(cluster.scheduler.workers) == 1)
        np.testing.assert_array_equal(product.compute(), expected)


def test_a_product_outlives_all_of_six_workers_but_a_deadly_task_does_not(monkeypatch):
    with (
        forking(),
        stock_cluster(6, memory_limit=0, silence_logs=60) as client,
        dask.config.set({"gemm-mp.block-side": 32}),
    ):
        scheduler = client.cluster.scheduler
        a = da.random.default_rng(0).normal(size=(384, 384), chunks=32)
        product = a.mp_matmul(mp.standard_normal((384, 384), 32))
        expected = product.compute()
        until(lambda: not scheduler.tasks)
        with stalling(client, ROUNDS, 1) as stalled:
            running = product.persist()
            until(stalled)
            # All stop at once, but the scheduler learns of one death after another.
            pids = client.run(os.getpid)
            for pid in pids.values():
                os.kill(pid, signal.SIGSTOP)
            for address, pid in pids.items():
                os.kill(pid, signal.SIGKILL)
                until(lambda address=address: address not in scheduler.workers)
            client.wait_for_workers(6, 60)
        np.testing.assert_array_equal(running.compute(), expected)

        monkeypatch.setattr("dask_gemm_mp.runtime.plugin.CALM_SECONDS", 0.05)
        before = set(scheduler.workers)
        with pytest.raises(KilledWorker, match="on 4 different workers"):
            mp.from_function(lambda rows, cols: os._exit(1), (1, 1)).compute()
        assert len(before & set(scheduler.workers)) >= 2
        client.wait_for_workers(6, 60)


def set_status(client, address, status):
    client.run(lambda dask_worker: setattr(dask_worker, "status", status), workers=[address])
    until(lambda: client.cluster.scheduler.workers[address].status == status)


def test_the_bits_survive_a_time_in_which_no_worker_runs():
    options = {"memory_limit": 0, "silence_logs": 50}  # With a limit, a worker ends its own pause.
    with stock_cluster(2, **options) as client, dask.config.set({"gemm-mp.block-side": 16}):
        scheduler, b = client.cluster.scheduler, normal(64)
        a = mp.standard_normal((64, 64), 16, "50D:50S").persist()
        factor = mp.linalg.cholesky(a @ a.T + mp.eye(64, 16))
        lazy = a @ a
        product, solution = lazy.compute(), factor.solve(b)

        def assert_same_bits():
            np.testing.assert_array_equal(client.compute(lazy).result(60), product)
            np.testing.assert_array_equal(factor.solve(b), solution)

        first, second = scheduler.workers  # Both pause, and only one goes on.
        for address in (first, second):
            set_status(client, address, Status.paused)
        running = client.compute(lazy)
        until(lambda: scheduler.unrunnable)
        set_status(client, second, Status.running)
        np.testing.assert_array_equal(running.result(60), product)
        del running

        kill(client, second)  # The other is still paused.
        assert_same_bits()

        until(lambda: len(scheduler.workers) == 2)
        kill(client, *scheduler.workers)
        assert_same_bits()
        client.wait_for_workers(2, 60)
        np.testing.assert_array_equal((a @ a).compute(), product)


def test_a_product_twice_the_size_of_memory():
    """Operands and result are 3 × 0.68 GB, on two workers of 510 MB."""
    n = 9216
    with stock_cluster(2, memory_limit="510MB", silence_logs=50) as client:
        pids = client.run(os.getpid)
        u, v = normal(2, n)
        a = mp.from_function(lambda rows, cols: np.subtract.outer(u[rows], v[cols]), (n, n), 1024)
        b = da.random.default_rng(0).uniform(size=(n, n), chunks=1024)
        assert "out of core" in str(mp.plan(a, b))
        product = (a @ b).persist()
        wait(product)
        assert mp.testing.relative_error(product, a, b, probes=2) < 1e-13
        assert client.run(os.getpid) == pids

        whole = mp.standard_normal((n, n), n)
        with pytest.raises(MemoryError, match=r"needs 1\.90 GiB.*has 486\.37 MiB.*chunks="):
            whole @ whole
