import importlib
import os
import platform
import sys
from contextlib import nullcontext
from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from dask_gemm_mp.backend import interface as backends
from dask_gemm_mp.backend.cpu import int8_kernels
from dask_gemm_mp.tile import devices
from support import fake_cupy, stock_cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if platform.machine() == "aarch64":
    # On an emulator, timing the int8 kernels at their full size takes minutes and tells nothing.
    int8_kernels._TIMED_SIDE = 64


def pytest_collection_finish():
    """This process has the real `sparse` by now. Workers take over its path."""
    hidden = str(Path(__file__).parent / "support" / "hidden")
    sys.path.insert(0, hidden)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [hidden, os.getenv("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not devices.gpu_available():
        pytest.skip("needs a GPU and CuPy")


@pytest.fixture(scope="session")
def _two_workers():
    with stock_cluster(2, default=False) as client:
        yield client


@pytest.fixture
def client(_two_workers):
    """Two one-thread worker processes, as the scheduler of this test only. Do not harm them."""
    workers = set(_two_workers.cluster.scheduler.workers)
    with _two_workers.as_current(), dask.config.set(scheduler="dask.distributed"):
        yield _two_workers
    assert set(_two_workers.cluster.scheduler.workers) == workers, "a shared worker has died"


@pytest.fixture
def free_launches(monkeypatch):
    """Calls to a GPU cost nothing, so even small matrices keep their factors there."""
    monkeypatch.setattr("dask_gemm_mp.backend.calls.LAUNCH_SECONDS", 0)
    monkeypatch.setattr("dask_gemm_mp.backend.calls.WAIT_SECONDS", 0)


@pytest.fixture
def no_compute():
    """Fails the test if anything is computed."""

    def refuse(*args, **kwargs):
        pytest.fail("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


@pytest.fixture(params=["numpy", "double", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    """The kernels of a device, with the surroundings that a task gives them."""
    on_cpu = request.param == "numpy"
    with fake_cupy.installed() if request.param == "double" else nullcontext():
        previous = devices.current.set("cpu" if on_cpu else "gpu")
        with np.errstate(all="ignore"):
            yield backends.current()
        devices.current.reset(previous)


@pytest.fixture(params=["h100", "mi250", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request, free_launches):
    if request.param == "real":
        yield importlib.import_module("cupy")
        return
    with fake_cupy.installed(request.param):
        yield importlib.import_module("cupy")
