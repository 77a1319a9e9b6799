"""Spreading the work of one task over the threads of its worker.

Each worker has one pool, which all of its tasks share, so they never use more threads between them
than the worker has. NumPy and BLAS release the GIL, and each job calls BLAS on one thread.
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import scipy.linalg  # noqa: F401  Its BLAS must be loaded before the libraries are listed.
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

#: Below this many entries read or written, handing work to other threads costs more than it saves.
_LEAST_ENTRIES = 2**19


class Threads(NamedTuple):
    """The threads that the running task may use."""

    number: int = 1
    worker: Hashable | None = None  #: Workers that share a process have separate pools.


current: contextvars.ContextVar[Threads] = contextvars.ContextVar(
    "dask_gemm_mp_threads",
    default=Threads(),  # noqa: B039  It is immutable.
)
#: A task on a GPU queues its work from one thread. It has these only inside `on_host_cores`.
host: contextvars.ContextVar[Threads | None] = contextvars.ContextVar(
    "dask_gemm_mp_host_threads", default=None
)
#: A thread enters this to work for the running task. On a GPU, it selects the task's device, and
#: waits for the thread's queued work on leaving.
on_device: contextvars.ContextVar[Callable[[], AbstractContextManager[None]]] = (
    contextvars.ContextVar("dask_gemm_mp_on_device", default=nullcontext)
)


@contextmanager
def on_host_cores(entries: float) -> Iterator[None]:
    """Give a task on a GPU its share of the host's cores, to draw or read that many `entries`."""
    threads = host.get() if entries >= _LEAST_ENTRIES else None
    previous = current.set(threads or current.get())
    try:
        yield
    finally:
        current.reset(previous)


@functools.cache
def find_threaded_libraries() -> dict[Any, bool]:
    """Return the BLAS and OpenMP libraries, and whether each has a limit for each thread."""
    # OpenMP's limit also reaches a BLAS that threadpoolctl does not know. Microsoft's is shared.
    return {
        library: _has_limit_per_thread(library)
        for library in ThreadpoolController().lib_controllers
        if library.prefix != "vcomp"
    }


def _has_limit_per_thread(library: Any) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return library.internal_api in ("mkl", "openmp")


def limit_this_thread() -> None:
    """Leave this thread one BLAS thread. Under OpenMP and MKL it inherits no limit from others."""
    for library, is_per_thread in find_threaded_libraries().items():
        if is_per_thread:
            library.set_num_threads(1)


@functools.cache
def _pool(threads: Threads) -> tuple[ThreadPoolExecutor, threading.Lock]:
    """Return a worker's pool of threads, and the lock that `turn` hands out."""
    executor = ThreadPoolExecutor(
        threads.number, thread_name_prefix="dask-gemm-mp", initializer=limit_this_thread
    )
    return executor, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


def turn() -> threading.Lock:
    """Return the lock that a task holds if it needs the whole worker, and much of its memory."""
    _, lock = _pool(current.get())
    return lock


def batches(items: list[T]) -> list[list[T]]:
    """Cut `items` into a few runs for each thread, so that small ones share the cost of a job."""
    threads = current.get().number
    wanted = 1 if threads == 1 else 4 * threads
    count = min(len(items), wanted)
    return [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]


def each(func: Callable[[T], R], items: Iterable[T], entries: float = _LEAST_ENTRIES) -> list[R]:
    """Call `func` on each item, on the task's threads if the `entries` touched are worth that."""
    items = list(items)
    threads = current.get()
    if threads.number == 1 or len(items) < 2 or entries < _LEAST_ENTRIES:
        return [func(item) for item in items]

    enter_device = on_device.get()
    with enter_device():
        pass  # This waits for what the task has queued, as the pool's threads have other streams.

    def run_job(item: T) -> R:
        # A job that waited for others in the same pool could deadlock.
        current.set(Threads())
        host.set(None)
        with enter_device():
            return func(item)

    executor, _ = _pool(threads)
    futures = [executor.submit(contextvars.copy_context().run, run_job, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        # After an error, no job may go on writing to buffers that the next task reuses.
        wait([future for future in futures if not future.cancel()])
