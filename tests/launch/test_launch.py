"""Local CPU clusters, on real worker processes."""

import copy
import logging
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import dask
import distributed
import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

from dask_gemm_mp.launch import cluster, local
from dask_gemm_mp.launch.cluster import ClusterOptions
from dask_gemm_mp.launch.local import split_cores
from dask_gemm_mp.launch.preload import trim_threshold

GLIBC = platform.libc_ver()[0] == "glibc"
MIB = 2**20


@contextmanager
def leaves_no_trace():
    environ, config = dict(os.environ), copy.deepcopy(dask.config.config)
    handlers = logging.getLogger("distributed").handlers
    levels = [handler.level for handler in handlers]
    yield
    assert dict(os.environ) == environ
    assert dask.config.config == config
    assert [handler.level for handler in handlers] == levels


def worker_settings(client):
    def read(dask_worker):
        return {
            "blas": {pool["num_threads"] for pool in threadpool_info()},
            "omp": os.environ["OMP_NUM_THREADS"],
            "trim": os.environ.get("MALLOC_TRIM_THRESHOLD_") if GLIBC else None,
            "profiler": "profile" in dask_worker.periodic_callbacks,
            "memory": dask_worker.memory_manager.memory_limit,
            "preloads": [preload.name for preload in dask_worker.preloads],
        }

    return list(client.run(read).values())


def listening_hosts(pids):
    sockets = [found for pid in pids for found in psutil.Process(pid).net_connections()]
    return {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}


def wait_until_resident(process, most):
    give_up = time.monotonic() + 10
    while process.memory_info().rss > most:
        assert time.monotonic() < give_up
        time.sleep(0.05)


def assert_freed_memory_is_kept_until_near_the_limit(client, worker):
    def growth_after_freeing(tiles, dask_worker):
        # Every eighth tile stays, so that what is freed is not at the top of the heap.
        before = psutil.Process().memory_info().rss
        dask_worker.kept = [np.ones(MIB) for _ in range(tiles)][7::8]
        return before, psutil.Process().memory_info().rss - before

    base, growth = client.run(growth_after_freeing, 16, workers=[worker])[worker]
    assert growth > 100 * MIB
    tiles = (620_000_000 - base) // (8 * MIB) // 8 * 8 + 7
    client.run(growth_after_freeing, tiles, workers=[worker])
    wait_until_resident(psutil.Process(client.run(os.getpid)[worker]), base + 200 * MIB)


def assert_large_arrays_are_reused_and_returned_when_idle(client, worker):
    def resident_after_freeing():
        freed, kept = np.ones(32 * MIB), np.ones(MIB)
        del freed
        return kept, psutil.Process().memory_info().rss

    def hurry(dask_worker):
        callback = dask_worker.periodic_callbacks["release-when-idle"]
        callback.stop()
        callback.callback_time = 50
        callback.start()

    process = psutil.Process(client.run(os.getpid)[worker])
    base = process.memory_info().rss
    running = client.submit(resident_after_freeing, workers=[worker])
    assert running.result()[1] > base + 200 * MIB
    client.run(hurry, workers=[worker])
    wait_until_resident(process, base + 100 * MIB)


def test_workers_are_set_up_alike_when_started_restarted_or_added(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    expected = {
        "blas": {1},
        "omp": "1",
        "trim": "56250000" if GLIBC else None,
        "profiler": False,
        "memory": 900_000_000,
        "preloads": ["json", "dask_gemm_mp.launch.preload"],
    }
    options = {"memory_limit": "900MB", "preload": "json", "dashboard_address": "127.0.0.1:0"}
    with leaves_no_trace(), cluster(1, **options) as client:
        assert distributed.default_client() is client
        assert os.environ["OMP_NUM_THREADS"] == "2"
        assert worker_settings(client) == [expected]
        client.restart()
        client.cluster.scale(2)
        client.wait_for_workers(2)
        assert worker_settings(client) == [expected, expected]
        pids = list(client.run(os.getpid).values())
        assert listening_hosts([os.getpid(), *pids]) == {"127.0.0.1"}
        if GLIBC:
            one, other = client.nthreads()
            assert_large_arrays_are_reused_and_returned_when_idle(client, one)
            assert_freed_memory_is_kept_until_near_the_limit(client, other)
    assert not any(psutil.pid_exists(pid) for pid in pids)


def test_an_error_in_the_block_stops_busy_workers_at_once(capfd, monkeypatch):
    close, waits = distributed.Nanny.close, {}

    def note_wait(nanny, timeout=5, **kwargs):
        # The first call is the one that waits for the worker's tasks, and then kills it.
        waits.setdefault(nanny.name, timeout)
        return close(nanny, timeout, **kwargs)

    monkeypatch.setattr(distributed.Nanny, "close", note_wait)
    with leaves_no_trace():
        with (  # noqa: PT012
            pytest.raises(ZeroDivisionError),
            cluster(2, threads_per_worker=3, profile=True, dashboard_address=None) as client,
        ):
            threads, settings = client.nthreads(), worker_settings(client)
            pids = list(client.run(os.getpid).values())
            busy = client.submit(time.sleep, 3600)
            while not client.call_stack():
                time.sleep(0.01)
            assert not busy.done()
            raise ZeroDivisionError
        assert waits == {0: 1, 1: 1}
    assert not any(psutil.pid_exists(pid) for pid in pids)
    assert capfd.readouterr().err == ""
    assert list(threads.values()) == [3, 3]
    assert all(found["profiler"] for found in settings)
    assert sum(found["memory"] for found in settings) <= distributed.system.MEMORY_LIMIT


def test_dashboard_takes_its_usual_port_or_silently_another(monkeypatch):
    def dashboard():
        with cluster(1, processes=False) as client:
            server = client.cluster.scheduler.http_server
            return server.address, server.port

    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = taken.getsockname()[1]
        monkeypatch.setattr(local, "DASHBOARD_PORT", usual)
        host, port = dashboard()
    assert host == "127.0.0.1"
    assert port != usual
    assert dashboard() == ("127.0.0.1", usual)


def test_in_process_workers_without_bokeh_leave_this_process_as_it_was(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed.dashboard.scheduler", None)
    pools = threadpool_info()
    with leaves_no_trace(), cluster(1, processes=False, dashboard_address="127.0.0.1:0") as client:
        # Other tests load scikit-learn, whose OpenMP pool has a limit for each thread.
        blas = [p for p in client.submit(threadpool_info).result() if p["user_api"] == "blas"]
        assert {pool["num_threads"] for pool in blas} == {1}
    assert threadpool_info() == pools


INTERRUPTED = """
import multiprocessing, sys, time
from dask_gemm_mp.launch import cluster

def work():
    time.sleep(0.2)  # Until the client has settled into waiting.
    print("now", flush=True)
    time.sleep(60)

if __name__ != "__main__" and sys.argv[1] == "starting":
    print("now", flush=True)

if __name__ == "__main__":
    try:
        with cluster(1, dashboard_address=None) as client:
            client.submit(work).result()
    except KeyboardInterrupt:
        print(multiprocessing.active_children())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("moment", ["starting", "working"])
def test_ctrl_c_is_quiet_and_leaves_no_worker(tmp_path, moment):
    script = tmp_path / "script.py"
    script.write_text(INTERRUPTED)
    with subprocess.Popen(
        [sys.executable, script, moment],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run in the background of a shell inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == "now\n"
            os.killpg(process.pid, signal.SIGINT)
            assert process.communicate(timeout=30) == ("[]\n", "")
        finally:
            process.kill()


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from dask_gemm_mp.launch import cluster\nwith cluster(1, dashboard_address=None): pass"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert 'if __name__ == "__main__":' in run.stderr.splitlines()[-1]


def test_a_worker_that_fails_to_start_is_explained():
    with (
        leaves_no_trace(),
        pytest.raises(RuntimeError, match=r"failed to start: TypeError.*'colour'"),
        cluster(1, dashboard_address=None, colour="red"),
    ):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_workers": 0}, "n_workers must be a positive integer or None, not 0"),
        ({"n_workers": 1.5}, "n_workers must be"),
        ({"n_workers": True}, "n_workers must be"),
        ({"threads_per_worker": -1}, "threads_per_worker must be"),
        ({"memory_limit": "lots"}, "memory_limit must be .* not 'lots'"),
        ({"memory_limit": "30MB"}, "at least 256MiB, not '30MB'"),
        ({"memory_limit": -1}, "memory_limit must be"),
        ({"device": "tpu"}, "device must be 'cpu', 'gpu' or 'auto', not 'tpu'"),
        ({"interface": "nowhere0"}, "'nowhere0' is not a valid network interface"),
        ({"dashboard_address": "localhost"}, "dashboard_address must be"),
        ({"asynchronous": True}, "asynchronous=True is not supported"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with leaves_no_trace(), pytest.raises(ValueError, match=message), cluster(**arguments):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("auto", "127.0.0.1:8787"),
        (None, "127.0.0.1:0"),
        (":9000", "127.0.0.1:9000"),
        (9000, "127.0.0.1:9000"),
        ("localhost:9000", "localhost:9000"),
    ],
)
def test_dashboard_address_always_has_a_host(given, address):
    options = ClusterOptions(None, None, "auto", "cpu", None, given, {})
    assert local.local_arguments(options)["dashboard_address"] == address


@pytest.mark.parametrize(
    ("cores", "n_workers", "threads", "split"),
    [
        (1, None, None, (1, 1)),
        (2, None, None, (2, 1)),
        (8, None, None, (4, 2)),
        (48, None, None, (6, 8)),
        (128, None, None, (8, 16)),
        (8, 3, None, (3, 2)),
        (2, 4, None, (4, 1)),
        (8, None, 4, (2, 4)),
        (2, None, 4, (1, 4)),
        (2, 3, 5, (3, 5)),
    ],
)
def test_split_of_cores(cores, n_workers, threads, split):
    assert split_cores(cores, n_workers, threads) == split


def test_trim_threshold_is_capped():
    assert trim_threshold(None) == trim_threshold(512 * 2**30) == 2_000_000_000
