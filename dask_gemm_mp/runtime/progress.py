"""A line of progress for calls that block for long, in a terminal or a notebook."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask.callbacks import Callback
from distributed import Future
from distributed.utils import is_kernel

from dask_gemm_mp.settings import setting

#: The line is drawn again after this many seconds.
_INTERVAL = 0.5


class _Line:
    """Shows the stages that are open, how far their present graph is, and the time so far."""

    def __init__(self) -> None:
        self.stages: list[str] = []
        #: The results of the graph that a cluster is running.
        self.futures: Sequence[Future[Any]] = ()
        #: The finished tasks, and all tasks, of the graph that Dask's threads are running.
        self.tasks = (0, 0)
        self._start = time.monotonic()
        self._width = 0

    def count_task(self, key: Any, result: Any, graph: Any, state: Any, worker: Any) -> None:
        """Dask's threaded scheduler calls this after each task."""
        left = sum(len(state[kind]) for kind in ("ready", "waiting", "running"))
        done = len(state["finished"])
        self.tasks = (done, done + left) if left else (0, 0)

    def draw_until(self, ended: threading.Event, delay: float) -> None:
        while not ended.wait(delay):
            self._write(self._text())
            delay = _INTERVAL
        if self._width:
            self._write("")

    def _text(self) -> str:
        done, total = self.tasks
        if futures := self.futures:
            done = sum(future.done() for future in futures)
            total = len(futures)
        share = f", {100 * done // total}% of this step" if total else ""
        return f"{': '.join(self.stages)}{share}, {time.monotonic() - self._start:.0f} s"

    def _write(self, text: str) -> None:
        print(text.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(text)


_line: ContextVar[_Line | None] = ContextVar("dask_gemm_mp_progress", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Show `name` while the block runs, once the outermost stage has lasted a few seconds.

    It also serves as a decorator.
    """
    with _open_line() as line:
        line.stages.append(name)
        try:
            yield
        finally:
            line.stages.pop()


@contextmanager
def track(futures: Sequence[Future[Any]]) -> Iterator[None]:
    """Count `futures` as the present step of the open stage, if there is one."""
    line = _line.get() or _Line()
    line.futures = futures
    try:
        yield
    finally:
        line.futures = ()


@contextmanager
def _open_line() -> Iterator[_Line]:
    """Yield the open line, or a new one that a thread draws if a person will see it."""
    line = _line.get()
    delay = setting("progress-after")
    if line is not None:
        yield line
        return
    if delay is None or not _is_watched():
        yield _Line()  # Nothing draws this one.
        return
    line = _Line()
    ended = threading.Event()
    drawing = threading.Thread(target=line.draw_until, args=(ended, delay), daemon=True)
    previous = _line.set(line)
    drawing.start()
    try:
        with Callback(posttask=line.count_task):
            yield line
    finally:
        ended.set()
        drawing.join()
        _line.reset(previous)


def _is_watched() -> bool:
    """Whether a person sees what we print. A log file gets no progress."""
    if is_kernel():
        return True
    return sys.stderr is not None and bool(sys.stderr.isatty())
