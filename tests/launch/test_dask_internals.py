"""The private parts of Dask that clusters are started with, and workers are watched with."""

import logging
import os
import subprocess
import sys

import psutil
import pytest
from distributed import Status

from dask_gemm_mp.launch import dask_internals
from dask_gemm_mp.runtime import gauges
from support import stock_cluster


def test_the_package_works_without_the_launchers_and_the_dashboards_private_imports():
    script = """if True:
        import sys, distributed.utils, distributed.worker_memory
        del distributed.utils.get_ip_interface, distributed.utils.silence_logging_cmgr
        del distributed.worker_memory.parse_memory_limit
        for module in ("core", "scheduler", "components"):
            sys.modules[f"distributed.dashboard.{module}"] = None
        import dask_gemm_mp as mp, dask_gemm_mp.cli
        print((mp.eye(3) @ mp.eye(3)).compute().trace())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3.0\n", done.stderr


def test_arguments_are_read_as_dask_reads_them():
    assert [dask_internals.memory_limit_in_bytes(n) for n in ("1MiB", 5000, None)] == [
        2**20,
        5000,
        0,
    ]
    with pytest.raises(ValueError, match="nowhere0"):
        dask_internals.check_interface("nowhere0")


def test_logging_is_silenced_only_inside_the_block():
    handlers = logging.getLogger("distributed").handlers
    handler = next(h for h in handlers if isinstance(h, logging.StreamHandler))
    before = handler.level
    with dask_internals.logging_at(45):
        assert handler.level == 45
    assert handler.level == before


def test_a_nanny_sets_only_known_variables_and_can_be_closed(monkeypatch):
    for name in dask_internals.nanny_variables():
        monkeypatch.setenv(name, "")  # So that it is put back afterwards.
        monkeypatch.delenv(name)
    before = set(os.environ)
    with stock_cluster(1, memory_limit="900MB") as client:
        assert set() < set(os.environ) - before <= dask_internals.nanny_variables()
        (pid,) = client.run(os.getpid).values()
        assert list(client.run(gauges.memory_limit).values()) == [900_000_000]
        (used,) = client.run(gauges.process_memory).values()
        assert used == pytest.approx(psutil.Process(pid).memory_info().rss, rel=0.2)
        client.submit(bytes, 10**6).result()
        (sent,) = client.run(gauges.bytes_sent).values()
        assert sent == pytest.approx(10**6, rel=0.01)
        dask_internals.abandon_tasks(client.cluster)
        assert [nanny.status for nanny in client.cluster.workers.values()] == [Status.closed]
