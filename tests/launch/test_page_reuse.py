"""A busy worker reuses its memory, and receives tiles where BLAS can read them."""

import platform
import threading

import numpy as np
import psutil
import pytest
from distributed import wait

import dask_gemm_mp as mp
from dask_gemm_mp.tile import frames, memory

MIB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It sets up glibc's malloc.")
def test_a_worker_keeps_freed_memory_only_while_it_is_far_from_its_limit():
    def kept_after_freeing(dask_worker, limit):
        # The worker's own callback runs on this thread too, so it cannot come between.
        release = dask_worker.periodic_callbacks["release-near-limit"].callback
        release.func(*release.args[:-1], limit)
        process = psutil.Process()
        freed = np.ones(200 * MIB, np.uint8)
        full = process.memory_info().rss
        del freed
        return 200 * MIB - (full - process.memory_info().rss)

    def count_faults():
        import resource

        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        memory.allocate((4096, 4096), np.float64, zero=True)[...] = 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    with mp.cluster(1, memory_limit="1GB", dashboard_address=None) as client:
        (kept,) = client.run(kept_after_freeing, limit=10**9).values()
        assert kept > 190 * MIB
        # Even in huge pages, 128 MiB of new memory takes 64 faults.
        assert client.submit(count_faults).result() < 32
        (kept,) = client.run(kept_after_freeing, limit=100 * MIB).values()
        assert kept < 10 * MIB


@pytest.mark.parametrize("precision", ["float64", "50D:50S"])
def test_a_block_that_came_over_tcp_is_not_copied(client, monkeypatch, precision):
    align, copied = frames._align, []

    def spy(frame):
        aligned = align(frame)
        copied.append(aligned is not frame)
        return aligned

    matrix = mp.standard_normal((256, 256), 64, precision).persist()
    wait(matrix)
    monkeypatch.setattr(frames, "_align", spy)
    for future in client.futures_of(matrix):
        # The length of a key shifts all that follows it in the message.
        for length in range(1, 9):
            client.submit(lambda block: block, future, key="k" * length + str(future.key)).result()
    assert copied
    assert not any(copied)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_a_slab_clears_its_padding_and_nothing_else(monkeypatch, dtype):
    empty = np.empty

    def dirty_empty(*args, **options):
        # The shared cluster's scheduler runs in this process, and allocates by this too.
        array = empty(*args, **options)
        if threading.current_thread() is threading.main_thread():
            array.view(np.uint8)[...] = 255
        return array

    monkeypatch.setattr(np, "empty", dirty_empty)
    shapes = [(3, 4096), (3, 3), (0, 4096), (4, 0), (5,), (2, 4096)]
    flat, views = memory.slab([(shape, dtype) for shape in shapes])
    assert np.count_nonzero(flat) == sum(view.nbytes for view in views) < flat.size
    for view in views:
        view[...] = 0
    assert not flat.any()
