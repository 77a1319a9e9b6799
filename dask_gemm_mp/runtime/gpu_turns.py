"""Running one task at a time on each GPU, as plans allow for the temporaries of only one."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from distributed import get_worker

from dask_gemm_mp.tile import devices

_locks: dict[int, threading.Lock] = {}
#: If a task starts a computation, Dask passes this on to the inner tasks. They must not wait for
#: the lock, as the outer task holds it.
_has_turn: ContextVar[bool] = ContextVar("dask_gemm_mp_has_turn", default=False)


@contextmanager
def take_turn(ordinal: int | None) -> Iterator[None]:
    """Enter a GPU once no other task runs on it. A worker takes its own, whatever `ordinal` is."""
    try:
        # A worker of one thread needs no lock, and so can go on while a task waits for others.
        takes_turns = get_worker().state.nthreads > 1
        ordinal = None
    except ValueError:  # This task is not on a worker.
        takes_turns = True
    with devices.using_gpu(ordinal):
        lock = _locks.setdefault(devices.current_gpu(), threading.Lock())
        must_wait = takes_turns and not _has_turn.get()
        with lock if must_wait else nullcontext():
            previous = _has_turn.set(True)
            try:
                yield
            finally:
                _has_turn.reset(previous)
