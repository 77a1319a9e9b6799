"""An event loop in virtual time, on which each actor runs as if it had a core to itself.

A callback costs its actor the CPU time that it really took, and an actor runs one callback at a
time. What a callback causes, over a socket too, happens no sooner than its end. Actors do not wait
for each other's callbacks, and the clock jumps over the waits inside `Clock.skipping`.
"""

from __future__ import annotations

import asyncio
import contextvars
import gc
import heapq
import itertools
import selectors
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Actor:
    """A process of the cluster."""

    cpu: float = 0.0  #: The seconds that it has been charged.
    free: float = 0.0  #: When its latest callback ended.
    #: Its callbacks that are due. Only the first is in the clock's own queue.
    waiting: deque[asyncio.Handle] = field(default_factory=deque)

    def start(self, coroutine: Any) -> asyncio.Task[Any]:
        """Run `coroutine`, and all that it sets going, at this actor's cost."""
        context = contextvars.copy_context()
        context.run(_actor.set, self)
        return asyncio.create_task(coroutine, context=context)


#: Callbacks that have no actor belong to the rehearsal itself, and take no time.
_actor: contextvars.ContextVar[Actor] = contextvars.ContextVar("actor")


class Clock(asyncio.SelectorEventLoop):
    """It replaces the step of asyncio's own loop, and so uses that loop's private parts."""

    def __init__(self) -> None:
        #: When the running callback began.
        self.now = 0.0
        self._began: float | None = None
        self._due: list[tuple[float, int, asyncio.Handle]] = []
        self._numbers, self._skips = itertools.count(), 0
        self._polled: set[int] = set()
        #: The CPU seconds of all actors' callbacks so far, and those of collecting their garbage.
        self._working = self._collecting = 0.0
        super().__init__()

    def time(self) -> float:
        return self.now + (0 if self._began is None else time.thread_time() - self._began)

    def set_all_clocks(self) -> None:
        """Have Dask and Tornado read this clock, for the rest of the process's life."""
        packages = "time", "distributed", "tornado"
        modules = [m for name, m in sys.modules.items() if name.partition(".")[0] in packages]
        for real in (time.time, time.monotonic, time.perf_counter):
            zero = real() - self.now
            for module in modules:
                for name in [name for name, value in vars(module).items() if value is real]:
                    setattr(module, name, lambda zero=zero: zero + self.time())

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """At other times idling takes real time, as a client in another process may be at work."""
        self._skips += 1
        try:
            yield
        finally:
            self._skips -= 1

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._enter(max(when, self.now), handle)
        return handle

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        """Python holds the GIL on any thread, so `func` runs here, at its actor's cost."""

        async def call() -> Any:
            return await executor.run(func, *args) if hasattr(executor, "run") else func(*args)

        return self.create_task(call())

    def _enter(self, when: float, handle: asyncio.Handle) -> None:
        heapq.heappush(self._due, (when, next(self._numbers), handle))

    def _poll(self, timeout: float, earliest: float) -> None:
        """Enter the callbacks of the sockets that are ready within `timeout` real seconds."""
        start = time.clock_gettime(time.CLOCK_MONOTONIC)
        events = self._selector.select(timeout)
        earliest += min(time.clock_gettime(time.CLOCK_MONOTONIC) - start, timeout)
        for key, mask in events:
            kinds = selectors.EVENT_READ, selectors.EVENT_WRITE
            for kind, handle in zip(kinds, key.data, strict=True):
                if mask & kind and handle and id(handle) not in self._polled:
                    self._polled.add(id(handle))
                    self._enter(earliest, handle)

    def _collect_garbage(self, seconds: float) -> float:
        """Give the share of collecting garbage for a callback that took these `seconds`.

        The actors share a heap, so a collection cannot be laid at any one's door.
        """
        self._working += seconds
        if gc.get_count()[0] > gc.get_threshold()[0]:
            start = time.thread_time()
            gc.enable()
            Actor()  # A new object sets off the collection that is due.
            self._collecting += time.thread_time() - start
        gc.disable()
        return seconds * self._collecting / self._working if seconds else 0.0

    def _run_once(self) -> None:
        while self._ready:
            self._enter(self.now, self._ready.popleft())
        wait = self._due[0][0] - self.now if self._due else 1.0
        if wait > 1e-3 and not self._skips:
            self._poll(wait, self.now)
        if not self._due:
            return
        self.now, _, handle = heapq.heappop(self._due)
        actor = handle._context.get(_actor)
        if actor and (not actor.waiting or actor.waiting[0] is not handle):
            if handle.cancelled():
                self._polled.discard(id(handle))
                return
            actor.waiting.append(handle)
            if len(actor.waiting) > 1:
                return
            if actor.free > self.now:
                self._enter(actor.free, handle)
                return
        self._polled.discard(id(handle))
        self._began = time.thread_time() if actor else None
        if not handle.cancelled():
            handle._run()
        end, self._began = self.time(), None
        if actor:
            end += self._collect_garbage(end - self.now)
            actor.cpu, actor.free = actor.cpu + end - self.now, end
            actor.waiting.popleft()
            if actor.waiting:
                self._enter(end, actor.waiting[0])
        while self._ready:
            self._enter(end, self._ready.popleft())
        self._poll(0, end)
