"""Tiles over MPI, on real MPICH and Open MPI. Most checks are in support/transport_job.py."""

import os
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import click
import dask
import pytest

from dask_gemm_mp.cli import connect
from dask_gemm_mp.cli.flags import take_cluster
from dask_gemm_mp.launch import mpi_transport
from dask_gemm_mp.transport import mpi_comm
from support.mpi import LIBRARIES, run_mpi

TESTS = Path(__file__).parents[1]
JOB = [sys.executable, "-m", "support.transport_job"]


@pytest.fixture(autouse=True)
def _importable(monkeypatch, tmp_path):
    """An editable install keeps the entry points that it was made with, so declare today's."""
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    (folder := tmp_path / "today-0.dist-info").mkdir()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{tmp_path}", prepend=os.pathsep)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_messages_between_workers(library):
    # The least thread support that serves, which is below that of Fujitsu's MPI.
    job = run_mpi([*JOB, "end"], env={"MPI4PY_RC_THREAD_LEVEL": "funneled"}, library=library)
    assert (job.returncode, job.stdout, job.stderr) == (0, "passed\n", ""), job.stderr


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_rank_that_dies_in_mid_transfer_fails_the_job(library):
    job = run_mpi([*JOB, "death"], timeout=60, library=library)
    assert job.returncode != 0
    assert job.stdout.startswith("started\n")


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_mpi_without_thread_support_leaves_tiles_on_tcp_and_says_so_once(library):
    script = """
import dask_gemm_mp as mp
with mp.cluster(mpi=True, dashboard_address=None) as client:
    print(*(worker[:21] for worker in client.nthreads()), client.submit(abs, -1).result())
"""
    single = {"MPI4PY_RC_THREAD_LEVEL": "single"}
    job = run_mpi([sys.executable, "-c", script], 3, env=single, library=library)
    assert (job.returncode, job.stdout) == (0, "tcp-auth://127.0.0.1: 1\n")
    (line,) = job.stderr.splitlines()
    assert "over TCP" in line
    assert "MPI_THREAD_SINGLE" in line


@pytest.mark.parametrize(
    ("extra", "settings", "on_main_thread", "protocol", "reason"),
    [
        ({"protocol": "tcp"}, {}, False, "tcp", None),
        ({"protocol": "mpi"}, {}, False, None, "MPI_THREAD_FUNNELED"),
        ({"security": True}, {}, True, None, "encrypt"),
        ({}, {"distributed.comm.require-encryption": True}, True, None, "encrypt"),
    ],
)
def test_when_else_tiles_stay_off_mpi(caplog, extra, settings, on_main_thread, protocol, reason):
    mpi = SimpleNamespace(THREAD_FUNNELED=1, Query_thread=lambda: 1)
    mpi.Is_thread_main = lambda: on_main_thread
    comm = SimpleNamespace(allgather=lambda own: [own] * 3)
    job = SimpleNamespace(mpi=mpi, comm=comm, rank=1, client_rank=1)
    with dask.config.set(settings):
        assert mpi_transport.choose_protocols(job, extra) == (protocol, protocol)
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("setting", "cray", "amd", "expected"),
    [
        (None, None, True, True),
        (None, None, False, False),
        (None, "0", True, False),
        (None, "1", False, True),
        (False, "1", True, False),
        (True, None, False, True),
    ],
)
def test_which_mpi_gets_device_memory(monkeypatch, setting, cray, amd, expected):
    for_amd = SimpleNamespace(MPIX_Query_rocm_support=lambda: 1, MPIX_Query_cuda_support=lambda: 0)
    monkeypatch.setattr(mpi_transport, "ctypes", SimpleNamespace(CDLL=lambda _: for_amd))
    monkeypatch.delenv(mpi_transport.CRAY_GPU_SUPPORT, raising=False)
    if cray:
        monkeypatch.setenv(mpi_transport.CRAY_GPU_SUPPORT, cray)
    with dask.config.set({"gemm-mp.gpu-aware-mpi": setting}):
        assert mpi_transport.is_gpu_aware(library_named("MPICH Version: 4.3.0"), amd) is expected


def library_named(version):
    return SimpleNamespace(__file__="MPI.so", Get_library_version=lambda: version)


@pytest.mark.parametrize(("version", "expected"), [("4.1.6", False), ("5.0.8", True)])
def test_open_mpi_is_believed_from_version_5(monkeypatch, version, expected):
    says_yes = SimpleNamespace(MPIX_Query_cuda_support=lambda: 1)
    monkeypatch.setattr(mpi_transport, "ctypes", SimpleNamespace(CDLL=lambda _: says_yes))
    monkeypatch.delenv(mpi_transport.CRAY_GPU_SUPPORT, raising=False)
    mpi = library_named(f"Open MPI v{version}, package: Open MPI")
    assert mpi_transport.is_gpu_aware(mpi, amd=False) is expected


def test_a_worker_without_an_interface_goes_by_the_address_that_faces_its_scheduler():
    with dask.config.set(scheduler_address="tcp://127.0.0.1:1"):
        never_started = mpi_comm.MPIBackend().get_listener("", None, True)
    assert never_started.default_host == "127.0.0.1"


@pytest.mark.parametrize(("mpi", "protocol"), [(True, None), (True, "tcp"), (False, "tcp")])
def test_the_command_passes_its_protocol_on(monkeypatch, mpi, protocol):
    def cluster(*_, **options):
        raise ValueError(f"the protocol is {options.get('protocol')}")

    monkeypatch.setattr(connect, "cluster", cluster)
    values = dict.fromkeys(connect.ClusterFlags._fields) | {"mpi": mpi, "protocol": protocol}
    expected = f"the protocol is {protocol}" if mpi else "needs --mpi"
    with pytest.raises((ValueError, click.UsageError), match=expected):
        take_cluster(values).connect().__enter__()
