"""What we rely on in Dask, NumPy and SciPy. If one fails, a workaround may have to change."""

import os
import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from dask.utils import key_split
from threadpoolctl import threadpool_info, threadpool_limits

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu, threads
from dask_gemm_mp.runtime.task import PinnedTask, make_task_list
from support.spies import uncopied


def test_only_dasks_own_list_holds_dependencies():
    assert Task("t", len, make_task_list([TaskRef("x")])).dependencies == {"x"}
    assert not Task("t", len, [TaskRef("x")]).dependencies


def test_an_underscore_keeps_the_format_in_a_task_prefix():
    assert key_split(("gemm_fp32-" + "0a" * 16, 0)) == "gemm_fp32"


def test_pins_survive_dask_arrays_optimizer_and_pickling():
    a = mp.standard_normal((8, 8), 4)
    product = mp.gemm(a, a, grid=(2, 2))
    [optimized] = dask.optimize(product.to_dask() + 1)
    graph = pickle.loads(pickle.dumps(dict(optimized.dask)))
    for key, task in product.expr.hlg.items():
        assert isinstance(graph[key], PinnedTask)
        assert graph[key].pin == task.copy().pin == task.substitute({}, key="other").pin


def test_dask_counts_a_blocks_entries():
    a = mp.standard_normal((64, 64), 16, "50D:50H").persist()
    assert sum(sizeof(block) for block in a.expr.hlg.values()) // 1024 == a.nbytes // 1024


def test_scipy_publishes_its_blas():
    assert all(cpu.blas.function(name) for name in ("dgemm", "sgemm", "dsyrk", "ssyrk"))


def test_tasks_share_the_cores_and_leave_blas_as_they_found_it():
    def blas_threads():
        return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}

    seen = set()

    @uncopied
    def tile(rows, cols):
        seen.update(blas_threads())
        return np.ones((2, 2))

    with threadpool_limits(2), dask.config.set(num_workers=len(threads.cores())):
        mp.from_function(tile, (4, 4), 2).compute()
        assert (seen, blas_threads()) == ({1}, {2})


def test_an_openmp_limit_reaches_our_pool_and_dasks_threads():
    # scikit-learn brings an OpenMP runtime, in which each new thread starts without a limit.
    script = """if True:
        import sklearn.cluster, threadpoolctl
        import dask_gemm_mp as mp
        from dask_gemm_mp.tile import parallel

        def limits(_=None):
            found = threadpoolctl.threadpool_info()
            return {lib["num_threads"] for lib in found if lib["user_api"] == "openmp"}

        parallel.current.set(parallel.Threads(2))
        print(parallel.each(limits, range(2)), limits())
        with mp.cluster(1, threads_per_worker=3, processes=False, dashboard_address=None) as client:
            print(set().union(*client.gather(client.map(limits, range(9)))))
    """
    environ = os.environ | {"OMP_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environ)
    assert done.stdout == b"[{1}, {1}] {3}\n{1}\n", done.stderr


def test_dask_arrays_reach_our_reflected_operators():
    assert isinstance(da.ones((2, 2)) @ mp.eye(2), mp.MixedArray)


def test_query_planning_gets_a_right_product_or_a_clear_error():
    script = """if True:
        import dask, distributed
        dask.config.set({"array.query-planning": True})
        import dask_gemm_mp as mp
        print((mp.eye(3) @ mp.eye(3)).compute().trace())
        z, x = [[1j]], [[[1.0]]]
        calls = (
            mp.eye(3).to_dask, lambda: mp.gemm(z, z), lambda: mp.gemm(x, x),
            lambda: mp.einsum("ijk,ijk->i", x, x), lambda: mp.tensordot(x, x, 1),
            lambda: mp.eye(3) @ [1, 2, 3],
        )
        for call in calls:
            try:
                call()
            except NotImplementedError as error:
                print("array.query-planning to False" in str(error))
        print(len(distributed.futures_of(mp.eye(3))))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["3.0", *["True"] * 6, "0"], done.stderr
