"""Counts and times of the task that is running."""

from __future__ import annotations

import functools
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
        #: The amount of each (quantity, label). The quantities "kernel", "convert", "check" and
        #: "compile" are in seconds.
        self.totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        #: The measured relative error of a product, from the task that audits it.
        self.error: float | None = None
        #: What to tell the user about a product that missed its tolerance.
        self.warning: str | None = None
        #: On a GPU: each timed quantity and label, with the events before and after its work.
        self.events: list[tuple[str, str, Any, Any]] = []
        self.start = time.perf_counter()
        self.stop = 0.0
        #: What each thread is timing, and since when.
        self._timers: dict[int, tuple[tuple[str, str], float]] = {}

    def switch(self, timer: tuple[str, str] | None) -> tuple[str, str] | None:
        """Count this thread's time under `timer` from now on, and return its previous timer."""
        with _counting:
            now = time.perf_counter()
            thread = threading.get_ident()
            previous, since = self._timers.pop(thread, (None, now))
            if previous:
                self.totals[previous] += now - since
            if timer:
                self._timers[thread] = timer, now
            return previous

    def so_far(self) -> dict[tuple[str, str], float]:
        """Return the totals, with the time of the calls that are still running."""
        with _counting:
            totals = self.totals.copy()
            for timer, since in self._timers.values():
                totals[timer] += time.perf_counter() - since
            return totals


current: ContextVar[Reading | None] = ContextVar("dask_gemm_mp_reading", default=None)
_counting = threading.Lock()


def reading() -> Reading:
    """Return the running task's reading. Outside a task, return one that nobody keeps."""
    return current.get() or Reading()


def count(quantity: str, label: str, amount: float) -> None:
    with _counting:
        reading().totals[quantity, label] += amount


@contextmanager
def timed(quantity: str, label: str) -> Iterator[None]:
    """Count the time of a block. On a GPU that is the device's time, and nothing waits for it."""
    task = reading()
    if devices.current.get() == "gpu":
        cuda = devices.library().cuda
        before = cuda.Event()
        after = cuda.Event()
        before.record()
        yield
        after.record()
        task.events.append((quantity, label, before, after))
    else:
        with timed_on_host(quantity, label):
            yield


@contextmanager
def timed_on_host(quantity: str, label: str) -> Iterator[None]:
    """Count this thread's time. The enclosing timer pauses, so that each moment counts once."""
    task = reading()
    outer = task.switch((quantity, label))
    try:
        yield
    finally:
        task.switch(outer)


compiling.timers.append(functools.partial(timed_on_host, "compile", "loops"))


def count_gpu_times() -> None:
    """Turn the task's events into seconds, once the GPU has finished its work."""
    events = reading().events
    while events:
        quantity, label, before, after = events.pop()
        milliseconds = devices.library().cuda.get_elapsed_time(before, after)
        count(quantity, label, milliseconds / 1000)
