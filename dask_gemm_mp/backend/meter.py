"""Counts and times of the task that is running."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask_gemm_mp.tile import compiling, devices


class Reading:
    """What one task has done so far."""

    def __init__(self) -> None:
        #: By (quantity, label). "kernel", "convert", "check" and "compile" are seconds.
        self.totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        #: The measured relative error of a product, from the task that audits it.
        self.error: float | None = None
        #: What to tell the user about a product that missed its tolerance.
        self.warning: str | None = None
        #: On a GPU: each timed quantity and label, with the events before and after its work.
        self.events: list[tuple[str, str, Any, Any]] = []
        self.start, self.stop = time.perf_counter(), 0.0
        #: What each thread is timing, and since when.
        self._timers: dict[int, tuple[tuple[str, str], float]] = {}

    def switch(self, timer: tuple[str, str] | None) -> tuple[str, str] | None:
        """Count this thread's time under `timer` from now on, and return its previous timer."""
        with _counting:
            now, thread = time.perf_counter(), threading.get_ident()
            previous, since = self._timers.pop(thread, (None, now))
            if previous:
                self.totals[previous] += now - since
            if timer:
                self._timers[thread] = timer, now
            return previous

    def so_far(self) -> dict[tuple[str, str], float]:
        """The totals, with the time of the calls that are still running."""
        with _counting:
            totals = self.totals.copy()
            for timer, since in self._timers.values():
                totals[timer] += time.perf_counter() - since
            return totals


current: ContextVar[Reading | None] = ContextVar("dask_gemm_mp_reading", default=None)
_counting = threading.Lock()


def reading() -> Reading:
    return current.get() or Reading()


def count(quantity: str, label: str, amount: float) -> None:
    with _counting:
        reading().totals[quantity, label] += amount


@contextmanager
def timed(quantity: str, label: str) -> Iterator[None]:
    """Count the time of a block. On a GPU that is the device's time, and nothing waits for it."""
    own = reading()
    if devices.current.get() == "gpu":
        before, after = (devices.library().cuda.Event() for _ in range(2))
        before.record()
        yield
        after.record()
        own.events.append((quantity, label, before, after))
    else:
        yield from _time_on_host(own, quantity, label)


def _time_on_host(own: Reading, quantity: str, label: str) -> Iterator[None]:
    outer = own.switch((quantity, label))
    try:
        yield
    finally:
        own.switch(outer)


@contextmanager
def _timed_compiling() -> Iterator[None]:
    yield from _time_on_host(reading(), "compile", "loops")


compiling.timers.append(_timed_compiling)


def count_gpu_times() -> None:
    """Turn the task's events into seconds, once the GPU has finished its work."""
    for quantity, label, *events in reading().events:
        count(quantity, label, devices.library().cuda.get_elapsed_time(*events) / 1000)
