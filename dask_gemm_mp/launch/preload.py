"""The settings that make a worker fast at tile products.

Workers preload this module, which also imports the package before the first task needs it. Dask
calls `dask_setup` in every new worker process, so one that is restarted or added later is set up
like the first.
"""

from __future__ import annotations

import ctypes
import logging
import os
import platform
import threading
from functools import partial

from distributed import Status, Worker
from threadpoolctl import threadpool_limits

from dask_gemm_mp.launch import http_guard
from dask_gemm_mp.runtime import gauges
from dask_gemm_mp.tile.devices import use_own_gpu
from dask_gemm_mp.tile.parallel import limit_this_thread
from dask_gemm_mp.transport import auth_comm

# A worker listens before it calls `dask_setup`.
auth_comm.register()

ONE_BLAS_THREAD = {
    "BLIS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}

# Only malloc's first arena can hold arrays above 64 MB, so only there are they reused. A thread
# keeps the arena that it first got, which is why this works best as a variable at start-up.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}

_MAX_TRIM_THRESHOLD = 2_000_000_000

# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
# With this trim threshold, malloc returns no memory to the system by itself.
_NEVER_TRIM = -1

# Freed memory is released above this fraction of the limit.
# By default Dask spills at 0.7, pauses at 0.8 and kills at 0.95.
_RELEASE_FRACTION = 0.6
# It is also released by a worker that has run no task for this many seconds.
_IDLE_SECONDS = 10


def trim_threshold(memory_limit: int | None) -> int:
    """How many free bytes malloc may keep at the top of a heap, when idle or near the limit.

    Dask counts those bytes as used. It spills at 0.7 of the limit and pauses at 0.8, so they must
    stay below the tenth that lies between.
    """
    if not memory_limit:
        return _MAX_TRIM_THRESHOLD
    return min(_MAX_TRIM_THRESHOLD, memory_limit // 16)


def dask_setup(worker: Worker) -> None:
    """Apply the settings to the process of a starting worker."""
    http_guard.dask_setup(worker)
    # The variables are for libraries that load later; threadpoolctl reaches those already loaded.
    os.environ.update(ONE_BLAS_THREAD)
    threadpool_limits(1)
    limit_task_threads(worker)
    # A closing worker warns about every task and transfer that its closing cuts short.
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(lambda _: worker.status not in (Status.closing, Status.closed))
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        limit = gauges.memory_limit(worker)
        threshold = trim_threshold(limit)
        _keep_freed_memory(libc, threshold)
        _release_when_idle(libc, worker, threshold)
        if limit:
            release = partial(_release_near_limit, libc, worker, limit)
            gauges.repeat(worker, "release-near-limit", release, seconds=0.1)


def limit_task_threads(dask_worker: Worker) -> None:
    """Give each thread of an idle worker one BLAS thread.

    Some BLAS libraries keep a limit for each thread, so every thread must set its own.
    """
    barrier = threading.Barrier(dask_worker.state.nthreads, timeout=5)

    def limit() -> None:
        limit_this_thread()
        use_own_gpu()  # The CuPy arrays that other tasks make belong there too.
        barrier.wait()  # Otherwise one thread could take two of the calls.

    for _ in range(barrier.parties):
        dask_worker.executor.submit(limit)


def _keep_freed_memory(libc: ctypes.CDLL, threshold: int) -> None:
    # An array that is mapped on its own has its pages faulted in anew, which costs more than a pass
    # over it does. Each round of a product fetches new panels, which can reuse those before.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_TRIM_THRESHOLD, threshold)
    # glibc read this at start-up. The new value is for child processes.
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(threshold)


def _release_when_idle(libc: ctypes.CDLL, worker: Worker, threshold: int) -> None:
    finished_before = 0

    def release() -> None:
        nonlocal finished_before
        running, finished = gauges.task_counts(worker)
        if not running and finished == finished_before:
            libc.malloc_trim(ctypes.c_size_t(threshold))
        finished_before = finished

    gauges.repeat(worker, "release-when-idle", release, _IDLE_SECONDS)


def _release_near_limit(libc: ctypes.CDLL, worker: Worker, limit: int) -> None:
    """Return freed memory if the worker is near its limit, and else keep all of it."""
    if gauges.process_memory(worker) <= _RELEASE_FRACTION * limit:
        # A product frees its panels, sums and result together, and the next one needs them all.
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
        return
    # Dask spills until the process shrinks, so what it frees must now go back without delay.
    libc.mallopt(_M_TRIM_THRESHOLD, trim_threshold(limit))
    # The trim threshold does not reach free allocations that lie between live ones. Without this a
    # worker could spill its tiles, look as full as before, and stay paused.
    libc.malloc_trim(ctypes.c_size_t(0))
