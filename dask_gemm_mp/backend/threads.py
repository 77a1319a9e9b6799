"""Keeping concurrent tasks from each starting a BLAS thread on every core."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_gemm_mp.tile.parallel import find_threaded_libraries


def cores() -> tuple[int, ...]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def blas_threads() -> int:
    """Return the number of threads that a call of BLAS from this thread would use."""
    libraries = find_threaded_libraries()
    return min((x.num_threads for x in libraries if x.user_api == "blas"), default=1)


def _set_threads(library: Any, threads: int) -> None:
    # From 3.8, threadpoolctl ignores all threads but the first that set a limit, until it is told
    # to forget that one. A limit is set and lifted by whichever task comes first and last.
    forget = getattr(library, "clear_controlling_thread", lambda force: None)
    forget(force=True)
    library.set_num_threads(threads)
    forget(force=True)


def _restore(limited: list[tuple[Any, int]]) -> None:
    """Give the libraries their earlier thread counts, latest first, and empty the list."""
    while limited:
        library, threads = limited.pop()
        _set_threads(library, threads)


class _Limit:
    """Where BLAS has one thread count per process, the last task to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = 0
        #: The libraries with one count per process that were limited, and their earlier counts.
        self._shared: list[tuple[Any, int]] = []

    @contextmanager
    def __call__(self, sharers: int) -> Iterator[None]:
        """Leave each of `sharers` concurrent tasks its share of the cores."""
        limit = max(1, len(cores()) // sharers)
        per_thread: list[tuple[Any, int]] = []
        with self._lock:
            self._tasks += 1
            for library, is_per_thread in find_threaded_libraries().items():
                threads = library.num_threads
                if threads > limit:
                    to_restore = per_thread if is_per_thread else self._shared
                    to_restore.append((library, threads))
                    _set_threads(library, limit)
        try:
            yield
        finally:
            with self._lock:
                self._tasks -= 1
                _restore(per_thread)
                if not self._tasks:
                    _restore(self._shared)


share_cores = _Limit()
