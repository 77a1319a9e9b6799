"""With a job queue, a program often builds its products before its workers have started."""

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from distributed import wait

import dask_gemm_mp as mp
from support import error, normal, stock_cluster

X = normal(96, 96)


@pytest.fixture(scope="module")
def built_early():
    """A cluster of three workers, and products that were built when it had none, or one."""
    with (
        stock_cluster(0, default=False) as client,
        client.as_current(),
        dask.config.set(scheduler="dask.distributed"),
    ):
        x = mp.asarray(X, chunks=16)
        square = x @ x
        cases = {
            "plain": (da.from_array(X, 16).mp_matmul(X), X @ X),
            "transposed": (square.T, (X @ X).T),
            "chain": (square @ square.T + 2 * square, X @ X @ (X @ X).T + 2 * X @ X),
            "slice": (square[:80, 5:], (X @ X)[:80, 5:]),
        }
        client.cluster.scale(1)
        client.wait_for_workers(1, 60)
        held = x.persist()
        cases["of a held matrix"] = held @ held.T, X @ X.T
        cases["under tol"] = mp.gemm(x, x, tol=1e-13), X @ X
        client.cluster.scale(3)
        client.wait_for_workers(3, 60)
        yield client, cases


def test_workers_that_join_before_a_product_runs_share_it(built_early):
    client, cases = built_early
    for name, (product, exact) in cases.items():
        with mp.profile() as recorded:
            result = product.persist()
            wait(result)
        holders = {worker for own in client.who_has(result).values() for worker in own}
        assert len(holders) == 3, name
        assert len(result._matrix.workers.names) == 3, name
        assert sum(recorded.flops.values()) > 0, name
        assert error(result, exact) < 1e-13, name
        assert np.isclose(product.mean().compute(), exact.mean()), name


def test_a_save_uses_the_workers_that_have_joined(tmp_path):
    with stock_cluster(0, processes=False) as client:
        A = mp.standard_normal((64, 64), chunks=16)
        C = A @ A
        client.cluster.scale(2)
        client.wait_for_workers(2, 60)
        with distributed.get_task_stream(client) as stream:
            mp.save(tmp_path / "C.zarr", C)
    assert len({task["worker"] for task in stream.data if "gemm_fp64" in str(task["key"])}) == 2
