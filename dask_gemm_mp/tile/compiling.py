"""Telling the task's meter, which lies in a higher layer, when Numba loads or compiles code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

#: Each of these gives a context that lasts while the thread loads or compiles.
timers: list[Callable[[], AbstractContextManager[None]]] = []


@contextmanager
def timed() -> Iterator[None]:
    """Count the time of the block as compiling, and not as the work that needed the code."""
    with ExitStack() as stack:
        for timer in timers:
            stack.enter_context(timer())
        yield
