"""Tasks without a cluster, on a node with several GPUs of limited memory and several threads."""

import gc
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.matrix.loading import load
from dask_gemm_mp.runtime.task import Layer, Pin, PinnedTask
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile import Region, Span, devices, parallel
from dask_gemm_mp.tile.formats import FLOAT64
from support import ALL_SIX, error, fake_cupy, normal

X = normal(50, 70)
Y = normal(70, 41, seed=1)


@pytest.fixture
def node():
    settings = {"scheduler": "threads", "num_workers": 4, "gemm-mp.block-side": 8}
    with fake_cupy.installed(count=3, memory=2**26) as gpu, dask.config.set(settings):
        yield gpu


@pytest.fixture
def cupy(node):
    return importlib.import_module("cupy")


def test_the_double_keeps_devices_and_streams_apart_and_runs_out_of_memory(node, cupy):
    with cupy.cuda.Device(1), ThreadPoolExecutor(1) as pool:
        x = cupy.zeros(2**22)
        assert pool.submit(cupy.cuda.runtime.getDevice).result() == 0
        with pytest.raises(MemoryError):
            cupy.zeros(2**22 + 1)
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        x + 1
    with cupy.cuda.Stream(non_blocking=True):
        y = cupy.zeros(1)
    with pytest.raises(RuntimeError, match="a race"):
        y + 1
    del x
    gc.collect()
    assert (node.used[1], node.peak[1]) == (0, 2**25)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: mp.gemm(x, y).compute(),
        lambda x, y: mp.gemm(x, y, tol=1e-3).compute(),
        lambda x, y: mp.gemm(x, y, device="cpu").compute(),
        lambda x, y: (mp.asarray(x, 16, "50D:50S").persist() @ y).to_dask().compute(),
        lambda x, y: mp.asarray(x, 16).matvec(Y),
        lambda x, y: mp.gemm(X, Y, device="gpu").compute(),
    ],
)
def test_tasks_run_on_the_gpu_that_the_caller_chose(node, cupy, program):
    cupy.cuda.Device(1).use()
    assert error(program(cupy.asarray(X), cupy.asarray(Y)), X @ Y) < 1e-3
    assert set(node.peak) == {1}
    assert devices.current_gpu() == 1


def test_operands_come_over_from_other_gpus(node, cupy):
    with cupy.cuda.Device(1):
        A = mp.asarray(cupy.asarray(X), 16, ALL_SIX).persist()
        a = A.compute()
    # Dask's threads make these chunks on GPU 0.
    y = da.from_array(Y, 16).map_blocks(cupy.asarray, meta=cupy.empty((0, 0)))
    with cupy.cuda.Device(2):
        C = mp.gemm(A, y, compute="float64", precision="float64").persist()
    assert {block.packed.device.id for block in dict(C.expr.hlg).values()} == {2}
    assert error(C.compute(), a @ Y) < 1e-14


def test_tasks_wait_for_the_copy_of_an_operand_on_the_callers_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        A = mp.asarray(cupy.asarray(X), 16)
    np.testing.assert_array_equal(A.compute(), X)


def test_tasks_take_turns_on_a_gpu_but_not_across_gpus(node):
    both = threading.Barrier(2, timeout=30)
    inside = []
    crowds = []

    def work():
        inside.append(devices.current_gpu())
        both.wait()  # Only a task on the other GPU can come here meanwhile.
        crowds.append(sorted(inside))
        both.wait()
        inside.remove(devices.current_gpu())

    tasks = [PinnedTask(n, work, pin=Pin(None, "gpu", 1, ordinal=n // 3)) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda task: task(), tasks))
    assert crowds == [[0, 1]] * 6


def test_a_task_may_compute_on_its_gpu_meanwhile(node):
    def product():
        return mp.gemm(X, Y, device="gpu").compute()

    assert error(PinnedTask("outer", product, pin=Pin(None, "gpu", 1))(), X @ Y) < 1e-14


def test_a_gpu_task_has_the_hosts_cores_only_to_make_tiles(node, cupy):
    everyone = threading.Barrier(4, timeout=30)

    def make(_):
        everyone.wait()
        return devices.current_gpu()

    def work():
        with parallel.on_host_cores(2**20):
            ordinals = parallel.each(make, range(4))
        return ordinals, parallel.current.get().number

    with cupy.cuda.Device(2):
        layer = Layer("token", find_workers("gpu"))
    layer.add("key", None, work)
    assert layer.tasks["key"]() == ([2] * 4, 1)


def test_tiles_are_drawn_on_the_hosts_cores(node):
    everyone = threading.Barrier(4, timeout=30)

    def draw(rows, cols):
        everyone.wait()
        return normal(512, 512, seed=rows.start + cols.start)

    region = Region(*Span.of((512, 512), [(0, 1)]) * 2)
    codes = np.full((2, 2), FLOAT64.code, np.uint8)
    pin = Pin(None, "gpu", 1, threads=4, ordinal=1)
    block = PinnedTask("load", load, region, codes, FLOAT64, draw, pin=pin)()
    found = assemble([block], region.shape, np.float64)
    np.testing.assert_array_equal(found[512:, :512], normal(512, 512, seed=512))
    assert set(node.peak) == {1}


def test_a_matrix_is_read_under_another_gpu_than_its_own(cupy):
    with cupy.cuda.Device(1):
        lazy = mp.asarray(cupy.asarray(X), 16)
        factored = mp.asarray(cupy.asarray(np.outer(range(256), np.ones(256))), 128, tol=1e-9)
        factored = factored.persist()
    assert error(mp.gemm(lazy, Y, grid=(2, 2)).compute(), X @ Y) < 1e-14
    assert error(factored.compute(), np.outer(range(256), np.ones(256))) < 1e-9
