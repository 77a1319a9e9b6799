"""GPU clusters and the binding of GPUs to ranks, against stand-ins for CuPy and dask-cuda."""

import copy
import importlib.util
import os
import sys
from types import SimpleNamespace

import dask
import pytest

from dask_gemm_mp.launch import cluster, mpi
from dask_gemm_mp.launch.cluster import ClusterOptions
from dask_gemm_mp.launch.gpus import Gpus, deal_gpus, gather_gpus, take_gpu
from dask_gemm_mp.launch.local import cuda_is_usable
from dask_gemm_mp.launch.ranks import Node
from dask_gemm_mp.tile import devices
from support import fake_cupy

# Follows dask-cuda 26.10 in its leading parameters, in what it passes on to LocalCluster (so that
# a keyword given twice fails here too) and in what it leaves behind in the calling process.
DASK_CUDA = """
import os
import dask
from distributed import LocalCluster

class LocalCUDACluster(LocalCluster):
    def __init__(self, CUDA_VISIBLE_DEVICES=None, n_workers=None, threads_per_worker=1,
                 memory_limit="auto", device_memory_limit="default", **kwargs):
        self.device_memory_limit = device_memory_limit
        assert threads_per_worker >= 1
        os.environ["RAPIDS_NO_INITIALIZE"] = "True"
        dask.config.set({"distributed-ucxx": {"tcp": None}})
        super().__init__(n_workers=0, threads_per_worker=threads_per_worker,
                         memory_limit=memory_limit, processes=True, config={}, **kwargs)
        self.new_spec["options"]["preload"] = self.new_spec["options"].get("preload", []) + ["json"]
        self.scale(n_workers or 1)
        self.sync(self._correct_state)
"""
FAIL = """
def fail(status):
    error = RuntimeError(f"cudaError{status}")
    error.status = status
    raise error
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put stand-ins on the path. `gpus` is the expression that CuPy counts devices with."""

    def install(gpus, amd=False, dask_cuda=True):
        (tmp_path / "cupy" / "cuda").mkdir(parents=True)
        (tmp_path / "cupy" / "__init__.py").write_text("class ndarray: pass")
        runtime = f"{FAIL}\nis_hip = {amd}\ndef getDeviceCount(): return {gpus}\n"
        runtime += "def getDeviceProperties(device): return {'totalGlobalMem': 2**29}\n"
        (tmp_path / "cupy" / "cuda" / "runtime.py").write_text(runtime)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "cupy", raising=False)
        monkeypatch.setitem(sys.modules, "dask_cuda", stand_in() if dask_cuda else None)

    def stand_in():
        module = importlib.util.module_from_spec(importlib.util.spec_from_loader("dask_cuda", None))
        exec(DASK_CUDA, vars(module))
        return module

    return install


def test_auto_starts_a_cuda_cluster_of_marked_workers(install):
    install(gpus=1)
    environ, config = dict(os.environ), copy.deepcopy(dask.config.config)
    with cluster(device="auto", resources={"disk": 2}, dashboard_address="127.0.0.1:0") as client:
        assert type(client.cluster).__name__ == "LocalCUDACluster"
        assert client.cluster.device_memory_limit == int(0.6 * 2**29)
        ((address, worker),) = client.scheduler_info()["workers"].items()
        assert address.startswith("tcp-auth://127.0.0.1:")
        assert (worker["nthreads"], worker["resources"]) == (1, {"GPU": 1, "disk": 2})
    assert "cupy" not in sys.modules
    assert (dict(os.environ), dask.config.config) == (environ, config)


@pytest.mark.parametrize(
    ("machine", "error", "message"),
    [
        ({"gpus": 1, "dask_cuda": False}, ImportError, r"\[cuda12\] or dask-gemm-mp\[cuda13\]"),
        ({"gpus": 0}, RuntimeError, "needs a usable GPU, but CuPy finds no device"),
        ({"gpus": "fail(35)"}, RuntimeError, "CuPy failed .*cudaError35"),
        ({"gpus": 8, "amd": True}, RuntimeError, "AMD GPUs; use mpi=True"),
    ],
)
def test_without_a_usable_gpu_auto_declines_and_gpu_says_why(install, machine, error, message):
    install(**machine)
    assert not cuda_is_usable()
    with pytest.raises(error, match=message), cluster(device="gpu"):
        pytest.fail("the block ran")


@pytest.mark.parametrize("gpus", ["fail(999)", "__import__('os')._exit(9)"])
def test_auto_does_not_take_a_broken_gpu_for_none(install, gpus):
    install(gpus=gpus)
    with pytest.raises(RuntimeError, match=r"CuPy failed .*9.*device='cpu'"):
        cuda_is_usable()


def test_more_workers_than_gpus_is_refused(install):
    install(gpus=2)
    with pytest.raises(ValueError, match=r"n_workers=3 .* 2 visible"), cluster(3, device="gpu"):
        pytest.fail("the block ran")


def test_without_cupy_auto_runs_on_the_cpu(install, monkeypatch):
    install(gpus=1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with cluster(1, device="auto", processes=False, dashboard_address=None) as client:
        assert type(client.cluster).__name__ == "LocalCluster"


def seeing(bus_ids):
    return Gpus(len(bus_ids), memory=2**30, bus_ids=tuple(bus_ids))


@pytest.mark.parametrize(
    ("seen", "dealt"),
    [
        (["abcd"] * 4, "abcd"),
        (["ab"] * 5, "ababa"),
        (["d", "c", "b", "a"], "dcba"),
        (["abc", "bca", "bac"], "abc"),
        (["ab", "a"], "ba"),
        (["ab", "cd", "ab", "cd"], "acbd"),
    ],
)
def test_workers_share_a_gpu_only_if_they_must(seen, dealt):
    found = deal_gpus({rank: seeing(ids) for rank, ids in enumerate(seen, 2)})
    assert found == dict(enumerate(dealt, 2))


def rank_of(rank, size):
    """A rank of a job on one node, whose workers all see what it does, and that node."""
    comm = SimpleNamespace(allgather=lambda own: [None, None, *[own] * (size - 2)])
    job = SimpleNamespace(rank=rank, comm=comm, mpi=None, link=SimpleNamespace(gpu_aware=False))
    return job, Node(dict.fromkeys(range(size), frozenset([0])))


@pytest.mark.parametrize(("rank", "ordinal", "share"), [(2, 0, 2), (4, 2, 1), (6, 0, 2)])
def test_a_rank_takes_its_gpu_from_a_runtime_that_has_started(monkeypatch, rank, ordinal, share):
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    job, node = rank_of(rank, 7)
    with fake_cupy.installed(count=4) as gpu:
        memory = take_gpu(job, node, "auto", gather_gpus(job, node, "auto"))
        assert (devices.current_gpu(), memory) == (ordinal, gpu.memory // share)
    assert job.link.gpu_aware


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (Gpus(0, reason="CuPy failed", broken=True), Gpus(0), "CuPy failed; mend that"),
        (Gpus(0), seeing("a"), "other workers have a GPU, but here CuPy finds no device"),
    ],
)
def test_a_rank_does_not_become_a_cpu_worker_in_silence(own, other, message):
    job, node = rank_of(2, 4)
    assert take_gpu(job, node, "auto", {2: Gpus(0), 3: Gpus(0)}) is None
    with pytest.raises(RuntimeError, match=message):
        take_gpu(job, node, "auto", {2: own, 3: other})


@pytest.mark.parametrize(
    ("seen", "asked", "limit"),
    [
        (["ab", "ab"], "auto", 2**30),
        (["a", "b"], "auto", 2**30),
        (["a", "a"], "auto", 2**29),
        (["ab", "ab"], "3GB", "3GB"),
    ],
)
def test_the_memory_limit_of_a_rank_follows_its_gpu(monkeypatch, seen, asked, limit):
    monkeypatch.setattr(mpi, "MEMORY_LIMIT", 2**40)
    job, node = rank_of(2, 4)
    job.link = None
    options = ClusterOptions(None, None, asked, "gpu", None, None, {})
    gpus = {rank: seeing(ids) for rank, ids in enumerate(seen, 2)}
    with fake_cupy.installed():
        assert mpi._prepare_worker(job, node, options, gpus)["memory_limit"] == limit
