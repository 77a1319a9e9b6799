"""Clusters made of MPI ranks, under a real mpiexec."""

import ast
import os
import sys
import textwrap

import pytest
from distributed.system import MEMORY_LIMIT

from dask_gemm_mp.backend.threads import cores as allowed_cores
from dask_gemm_mp.launch import cluster
from dask_gemm_mp.launch.ranks import Node
from support.mpi import run_mpi

PRELUDE = """
import functools, os, sys, time
from dask_gemm_mp import launch
cluster = functools.partial(launch.cluster, mpi=True, interface="lo", dashboard_address=None)
rank = int(os.environ["PMI_RANK"])
"""


def run_script(source, ranks=3, **options):
    script = PRELUDE + textwrap.dedent(source)
    return run_mpi([sys.executable, "-c", script], ranks, timeout=60, **options)


def test_each_rank_plays_its_part_with_its_share_of_the_node():
    job = run_script(
        """
        import copy, dask, psutil, threadpoolctl

        def listening():
            sockets = psutil.Process().net_connections()
            return {tuple(found.laddr) for found in sockets if found.status == "LISTEN"}

        launchers = listening()  # Every rank inherits mpiexec's own socket.

        def hosts():
            return {host for host, _ in listening() - launchers}

        def describe(dask_worker):
            return dask_worker.name, (
                dask_worker.state.nthreads,
                dask_worker.memory_manager.memory_limit,
                {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
                "profile" in dask_worker.periodic_callbacks,
                hosts(),
            )

        if rank > 1:  # Bind each worker to one core, as a launcher would.
            cores = sorted(os.sched_getaffinity(0))[:2]
            os.sched_setaffinity(0, {cores[rank % len(cores)]})
        config = copy.deepcopy(dask.config.config)
        with cluster(2, interface=None, dashboard_address="127.0.0.1:0") as client:
            workers = dict(client.run(describe).values())
            scheduler = client.run_on_scheduler(hosts)
            total = dask.delayed(sum)([1, 2]).compute()
        try:
            with cluster():
                pass
        except RuntimeError as error:
            print((rank, workers, scheduler, total, dask.config.config == config, str(error)))
        """,
        ranks=4,
        env={"OPENBLAS_NUM_THREADS": "2"},
    )
    assert (job.returncode, job.stderr) == (0, "")
    rank, workers, scheduler, total, same_config, second_cluster = ast.literal_eval(job.stdout)
    worker = (1, MEMORY_LIMIT // 4, {1}, False, {"127.0.0.1"})
    assert workers == {2: worker, 3: worker}
    assert (rank, scheduler, total, same_config) == (1, {"127.0.0.1"}, 3, True)
    assert "only one cluster" in second_cluster


def test_all_ranks_take_the_clients_secret_and_serve_nobody_else(tmp_path):
    job = run_script(
        f"""
        import dask, distributed, urllib.error, urllib.request
        from distributed.comm import CommClosedError, connect

        def is_refused(address):
            try:
                client.sync(connect, "tcp://" + address.partition("://")[2])
            except CommClosedError:
                return True

        dask.config.set({{"gemm-mp.secret-file": f"{tmp_path}/{{rank}}"}})
        with cluster() as client:
            (worker,) = client.nthreads()
            print(worker[:6], is_refused(worker), is_refused(client.scheduler.address))
            with distributed.Client(client.scheduler.address) as second:
                print(second.submit(abs, -1).result())
            try:
                urllib.request.urlopen(client.dashboard_link.replace("status", "hardware"))
            except urllib.error.HTTPError as error:
                print(error.code)
        """
    )
    assert (job.returncode, job.stdout) == (0, "mpi:// True True\n1\n403\n"), job.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["1"]


def test_an_empty_block_succeeds_in_a_script_that_finalises_mpi_itself():
    job = run_script(
        """
        from mpi4py import MPI
        with cluster():
            pass
        MPI.Finalize()
        print("after", rank)
        """
    )
    assert (job.returncode, job.stdout, job.stderr) == (0, "after 1\n", "")


def test_the_job_exits_as_the_block_does():
    job = run_script(
        """
        with cluster(protocol="tcp") as client:
            assert all(worker.startswith("tcp-auth://") for worker in client.nthreads())
            print(*client.nthreads().values())
            sys.exit(3)
        """
    )
    assert (job.returncode, job.stderr) == (3, "")
    assert 1 <= int(job.stdout) <= len(allowed_cores())


def test_an_exception_reaches_the_caller_and_fails_the_job_even_if_caught():
    job = run_script(
        """
        try:
            with cluster() as client:
                client.close()
                raise KeyError("tile")
        except KeyError as error:
            print(rank, repr(error))
        """
    )
    assert (job.returncode, job.stdout, job.stderr) == (1, "1 KeyError('tile')\n", "")


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (2, "", "needs at least 3 ranks (scheduler, client, worker) and has 2"),
        (2, "interface='nowhere0'", "'nowhere0' is not a valid network interface"),
        (3, "device='gpu'", "rank 2 cannot start: device='gpu' needs a usable GPU"),
    ],
)
def test_a_cluster_that_cannot_start_raises_on_the_client_alone(ranks, arguments, message):
    job = run_script(
        f"""
        sys.modules["cupy"] = None
        try:
            with cluster({arguments}):
                print("the block ran")
        except (RuntimeError, ValueError) as error:
            sys.exit(str(error))
        """,
        ranks,
    )
    assert (job.returncode, job.stdout) == (1, "")
    (line,) = job.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("preload='no_such_module'", "rank 2 failed to run its worker: ModuleNotFoundError"),
        ("preload='import time; time.sleep(60)', death_timeout=2 if rank == 1 else 60", "waited 2"),
    ],
)
def test_a_worker_that_fails_or_never_connects_ends_the_job(arguments, message):
    job = run_script(f"with cluster({arguments}): print('the block ran')")
    assert job.returncode != 0
    assert "the block ran" not in job.stdout
    assert message in job.stderr


def test_each_gpu_worker_gets_its_own_device_after_mpi_has_started_the_runtime():
    job = run_script(
        """
        import dask_gemm_mp as mp
        from dask_gemm_mp.tile import devices
        from support import fake_cupy

        fake_cupy.install("mi250", count=3)

        def describe(dask_worker):
            state = dask_worker.state
            return dask_worker.name, (
                sorted(fake_cupy.Gpu.current.contexts | set(fake_cupy.Gpu.current.peak)),
                state.nthreads,
                state.total_resources,
                dask_worker.memory_manager.memory_limit,
            )

        with cluster(device="gpu", memory_limit="1GB") as client:
            ordinals = [
                client.submit(devices.current_gpu, workers=[n], pure=False).result() for n in (2, 3)
            ]
            A = mp.standard_normal((256, 256), chunks=64, precision="50D:50S")
            assert abs((A @ A).compute() - A.compute() @ A.compute()).max() < 1e-3
            print((ordinals, dict(client.run(describe).values())))
            sys.exit(0)  # This is a success too.
        """,
        ranks=4,
        env={"PYTHONPATH": os.pathsep.join(sys.path), "MPICH_GPU_SUPPORT_ENABLED": "0"},
    )
    assert (job.returncode, job.stderr) == (0, "")
    rest = (1, {"GPU": 1}, 10**9)
    assert ast.literal_eval(job.stdout) == ([0, 1], {2: ([0], *rest), 3: ([1], *rest)})


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_mpi", None)
    with pytest.raises(ImportError, match=r"dask-gemm-mp\[mpi\]"), cluster(mpi=True):
        pytest.fail("the block ran")


def cores(start, stop):
    return frozenset(range(start, stop))


@pytest.mark.parametrize(
    ("ranks", "usable", "threads"),
    [
        ({rank: cores(12 * rank, 12 * rank + 12) for rank in range(4)}, 12, [12, 12]),
        (dict.fromkeys(range(4), cores(0, 48)), 48, [24, 24]),
        (dict.fromkeys(range(4, 8), cores(0, 48)), 48, [12, 12, 12, 12]),
        ({4: cores(0, 24), 5: cores(0, 24), 6: cores(24, 48)}, 24, [12, 12, 24]),
        (dict.fromkeys(range(4), cores(0, 64)), 8, [4, 4]),
        (dict.fromkeys(range(5), cores(0, 2)), 2, [1, 1, 1]),
    ],
    ids=["bound", "unbound", "workers-only", "by-socket", "quota", "oversubscribed"],
)
def test_workers_split_the_cores_that_they_may_run_on(ranks, usable, threads):
    node = Node(ranks)
    assert [node.threads(rank, usable) for rank in node.workers] == threads
