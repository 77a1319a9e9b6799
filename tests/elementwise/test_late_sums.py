"""A sum that recompresses lazy products is planned again when workers join."""

import distributed
import numpy as np

import dask_gemm_mp as mp
from support import error, stock_cluster


def test_a_sum_of_factored_products_uses_the_workers_that_have_joined():
    with stock_cluster(1, processes=False) as client:
        x = np.linspace(0, 1, 512)[:, None]
        k = mp.asarray(np.exp(-((x - 2 * x.T) ** 2)), chunks=256, tol=1e-4)
        exact = k.compute() @ k.compute()
        total = mp.gemm(k, k, tol=1e-4) + mp.gemm(k, k, alpha=2, tol=1e-4)
        assert total._matrix.table.may_have_factors
        client.cluster.scale(2)
        client.wait_for_workers(2, 60)
        with distributed.get_task_stream(client) as stream:
            assert error(total.compute(), 3 * exact) < 1e-3
    assert len({task["worker"] for task in stream.data if "gemm" in str(task["key"])}) == 2
