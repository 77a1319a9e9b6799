"""Blocks in transit: Dask's serializers, and a cluster with one GPU worker and one CPU worker."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed import wait
from distributed.protocol import deserialize, deserialize_bytes, serialize, serialize_bytes

import dask_gemm_mp as mp
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.matrix.loading import load
from dask_gemm_mp.runtime import gpu_cards, workers
from dask_gemm_mp.runtime import serialize as ours
from dask_gemm_mp.tile import Block, Region, Span, devices, maps
from dask_gemm_mp.tile.formats import FLOAT64
from support import ALL_SIX, error, fake_cupy, normal, stock_cluster

UCX = ("cuda", "dask", "pickle")
X, Y = normal(50, 70), normal(70, 41, seed=1)


def one_block(precision, side=8):
    region = Region(*Span.of((side, side), [(0, 1)]) * 2)
    tiles = [normal(side, side, seed=seed) for seed in range(4)]
    return load(region, maps.resolve(precision, (2, 2), 0), FLOAT64, tiles)


def values(block):
    return assemble([block], block.region.shape, np.float64)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(ours, "_gpu_worker", threading.Event())
    with fake_cupy.installed() as device:
        yield device


@pytest.mark.parametrize("precision", ["float64", "float8_e5m2", "50D:50B"])
@pytest.mark.parametrize("families", [("dask",), UCX])
def test_a_cpu_block_travels_without_a_copy(precision, families):
    block = one_block(precision, 256)
    header, frames = serialize(block, families, on_error="raise")
    back = deserialize(header, frames)
    assert header["serializer"] == "dask"
    assert all(np.shares_memory(t.data, back.tiles[k].data) for k, t in block.tiles.items())
    np.testing.assert_array_equal(values(back), values(block))


@pytest.mark.parametrize("precision", ["float64", "50D:50Q"])
def test_dask_counts_the_bytes_of_a_block(gpu, precision):
    block = one_block(precision, 64)
    assert block.nbytes <= sizeof(block) == sizeof(block.on("gpu")) < block.nbytes + 100


@pytest.mark.parametrize("precision", ["float64", ALL_SIX, "zero"])
@pytest.mark.parametrize("origin", ["cpu", "gpu"])
@pytest.mark.parametrize("gpu_worker", [False, True])
def test_a_block_returns_to_the_gpu_only_on_a_gpu_worker(gpu, precision, origin, gpu_worker):
    block = replace(one_block(precision).on(origin), residual=normal(16, 4))
    if gpu_worker:
        ours.keep_blocks_on_gpu()
    spilled = deserialize_bytes(serialize_bytes(block, on_error="raise"))
    for back in (spilled, deserialize(*serialize(block, UCX, on_error="raise"))):
        assert back.device == (block.device and (origin if gpu_worker else "cpu"))
        np.testing.assert_array_equal(values(back), values(block))
        np.testing.assert_array_equal(back.residual, block.residual)


@pytest.mark.parametrize("precision", ["float64", ALL_SIX])
def test_ucx_gets_device_memory(gpu, precision):
    block = one_block(precision).on("gpu")
    ours.keep_blocks_on_gpu()
    gpu.uploads.clear()
    header, frames = serialize(block, UCX, on_error="raise")
    assert all(hasattr(frame, "__cuda_array_interface__") for frame in frames)
    assert deserialize(header, frames).device == "gpu"
    assert gpu.uploads == gpu.downloads == []


def test_copies_do_not_queue_behind_products(gpu):
    block = one_block(ALL_SIX).on("gpu")
    ours.keep_blocks_on_gpu()
    gpu.copies_aside.clear()
    assert deserialize(*serialize(block, on_error="raise")).device == "gpu"
    assert gpu.copies_aside == [True, True]


def test_the_threads_that_move_blocks_keep_to_their_workers_gpu(monkeypatch):
    monkeypatch.setattr(ours, "_gpu_worker", threading.Event())
    with fake_cupy.installed(count=4) as gpu, ThreadPoolExecutor(1) as offloading:
        devices.assign_gpu(2)
        ours.keep_blocks_on_gpu()
        block = one_block(ALL_SIX).on("gpu")
        loose = Block(block.region, block.tiles)  # It takes a kernel to pack this one.
        back = offloading.submit(lambda: deserialize(*serialize(loose, on_error="raise"))).result()
        assert back.device == "gpu"
        np.testing.assert_array_equal(values(back), values(block))
        assert gpu.contexts == set(gpu.peak) == {2}


def test_ucx_frames_reach_a_process_without_cupy(gpu, monkeypatch):
    block = one_block(ALL_SIX)
    header, frames = serialize(block.on("gpu"), UCX, on_error="raise")
    monkeypatch.setattr("dask_gemm_mp.tile.devices.gpu_available", lambda: False)
    back = deserialize(header, [SimpleNamespace(copy_to_host=frame.get) for frame in frames])
    monkeypatch.undo()
    np.testing.assert_array_equal(values(back), values(block))


def test_a_block_that_does_not_fit_on_the_gpu_waits_on_the_host(gpu, monkeypatch):
    def full(_):
        raise MemoryError

    block = one_block("float64")
    sent = serialize(block.on("gpu"), on_error="raise")
    ours.keep_blocks_on_gpu()
    monkeypatch.setattr(sys.modules["cupy"], "asarray", full)
    back = deserialize(*sent)
    assert back.device == "cpu"
    np.testing.assert_array_equal(values(back), values(block))


@pytest.mark.parametrize(
    ("resources", "module", "expected"),
    [
        ({}, "other", False),
        ({"GPU": 1}, "other", True),
        ({}, "dask_cuda.plugins", True),
        ({"GPU": 0}, "dask_cuda.plugins", False),
    ],
)
def test_which_workers_use_their_gpu(gpu, resources, module, expected):
    plugins = {"plugin": type("Plugin", (), {"__module__": module})()}
    worker = SimpleNamespace(plugins=plugins, state=SimpleNamespace(total_resources=resources))
    assert workers.claim_gpu(worker) == expected


async def _become_gpu_worker(dask_worker):
    fake_cupy.install(count=2)
    devices.assign_gpu(1)
    await dask_worker.set_resources(GPU=1)


def _held(dask_worker):
    return {x.device for x in dask_worker.data.values() if isinstance(x, Block)} - {None}


def _uploaded():
    return sum(fake_cupy.Gpu.current.uploads)


@pytest.fixture(scope="module")
def _mixed_cluster():
    with stock_cluster(2, default=False) as client:
        gpu_worker, cpu_worker = client.scheduler_info()["workers"]
        client.run(_become_gpu_worker, workers=[gpu_worker])
        yield client, gpu_worker, cpu_worker


@pytest.fixture
def mixed(_mixed_cluster):
    """The client, which has no CuPy, and the addresses of the GPU worker and the CPU worker."""
    settings = {"scheduler": "dask.distributed", "gemm-mp.block-side": 8}
    with _mixed_cluster[0].as_current(), dask.config.set(settings):
        yield _mixed_cluster


def test_tiles_cross_between_cpu_and_gpu_workers(mixed):
    client, gpu_worker, cpu_worker = mixed
    A, B = mp.asarray(X, 16, ALL_SIX).persist(), mp.asarray(Y, 16, "50D:50H").persist()
    wait([A, B])
    assert client.run(_held) == {gpu_worker: {"gpu"}, cpu_worker: set()}
    on_cpu = mp.gemm(A, B, compute="float64", device="cpu").persist()
    wait(on_cpu)
    assert client.run(_held)[cpu_worker] == {"cpu"}
    with mp.profile() as profile:
        back = mp.gemm(on_cpu, B.T, compute="bfloat16").compute()
    assert set(profile.flops) == {"bfloat16"}
    a, b = A.compute(), B.compute()
    assert error(on_cpu.compute(), a @ b) < 1e-14
    assert error(back, a @ b @ b.T) < 0.01


def test_tol_and_reductions_on_a_gpu_worker(mixed):
    A, B = mp.asarray(X, 16), mp.asarray(Y, 16)
    assert mp.plan(A, B, tol=5e-3).flops["float16"]
    C = mp.gemm(A, B, tol=5e-3, grid=(2, 2)).persist()
    assert error(C.to_dask().compute(), X @ Y) <= 5e-3
    assert error(C.matvec(Y[0]), C.compute() @ Y[0]) < 1e-14
    assert error(C.norm().compute(), np.linalg.norm(C.compute())) < 1e-14


def test_a_received_block_is_uploaded_once(mixed, gpu):
    client, gpu_worker, _ = mixed
    block = one_block("float64")
    before = client.run(_uploaded, workers=[gpu_worker])[gpu_worker]
    workers.find_workers()
    future = client.scatter([block.on("gpu")], workers=[gpu_worker], hash=False)[0]
    tasks = [
        client.submit(lambda b: b.on("gpu").nbytes, future, workers=[gpu_worker], pure=False)
        for _ in range(3)
    ]
    assert client.gather(tasks) == [block.nbytes] * 3
    assert client.run(_uploaded, workers=[gpu_worker])[gpu_worker] - before == block.nbytes


def test_a_gpu_task_that_lands_on_a_cpu_worker_runs_there(mixed):
    client, _, cpu_worker = mixed
    product = mp.gemm(mp.asarray(X, 16), mp.asarray(Y, 16), compute="float16")
    assert mp.plan(X, Y, compute="float16").flops["float16"]
    assert error(client.compute(product, workers=[cpu_worker]).result(), X @ Y) < 1e-6


def test_a_worker_keeps_to_the_gpu_that_it_was_given(mixed):
    client, gpu_worker, _ = mixed
    assert error((mp.asarray(X, 16) @ mp.asarray(Y, 16, "50D:50S")).compute(), X @ Y) < 1e-6
    assert client.run(lambda: set(fake_cupy.Gpu.current.peak), workers=[gpu_worker]) == {
        gpu_worker: {1}
    }


@pytest.fixture
def in_process(gpu):
    """Two workers of two threads, which share this process and so its one GPU."""
    with stock_cluster(2, processes=False, threads_per_worker=2, resources={"GPU": 1}) as client:
        yield client


def test_workers_on_one_card_plan_for_their_share_and_one_task(gpu, in_process):
    machine = workers.find_workers().machine
    assert (machine.workers, machine.threads, machine.memory) == (2, 1, gpu.memory // 2)


def test_a_worker_whose_gpu_fails_is_not_left_out_in_silence(in_process, monkeypatch):
    def fail(device):
        raise RuntimeError("cudaErrorDevicesUnavailable")

    with monkeypatch.context() as broken:
        broken.setattr(sys.modules["cupy"].cuda.runtime, "getDeviceProperties", fail)
        with pytest.raises(RuntimeError, match=r"worker 0 .*cudaErrorDevicesUnavailable"):
            mp.gemm(X, Y)
        assert workers.find_workers("cpu").machine.workers == 2
    assert workers.find_workers().device == "gpu"


@pytest.mark.parametrize(
    ("protocol", "compute", "size", "advice"),
    [
        ("tcp", "float64", 32768, "mpi=True"),
        ("mpi", "float64", 65536, None),
        ("mpi", "float16", 65536, "fewer GPUs may be faster"),
        ("tcp", "float64", 1024, None),
    ],
)
def test_a_plan_says_when_transfers_will_dominate(monkeypatch, protocol, compute, size, advice):
    def worker(n):
        card = gpu_cards.Card("NVIDIA H100", 80 * 10**9, ("float64", "float32", "float16"), 2)
        info = {"name": n, "nthreads": 1, "address": f"{protocol}://127.0.0.1:{n}"}
        return info, workers._Facts((n,), card)

    four = workers._cluster_workers([worker(n) for n in range(4)], "gpu")
    monkeypatch.setattr(workers, "_local_workers", lambda *_, **__: four)
    A, B = (mp.standard_normal((size, size), size // 16, seed=n) for n in range(2))
    notes = [note for note in mp.plan(A, B, compute=compute).notes if "transfers" in note]
    assert [note.endswith(advice) for note in notes] == ([True] if advice else [])
