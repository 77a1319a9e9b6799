"""Running a long task so that it never waits for another to start, and loses no work.

When a block is lost, the scheduler takes back every task that depends on it, makes the block again,
and then hands the tasks out anew. A task that is taken back must free its thread, which the block's
own task may need. So such a task is a generator. It is set aside on its worker with all its sums,
and the next run there goes on where it stopped.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
from collections.abc import Generator, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from dask.typing import Key
from distributed import Reschedule, Worker, get_worker

from dask_gemm_mp.backend import meter
from dask_gemm_mp.tile import devices, memory

T = TypeVar("T")
#: It yields a future to wait for, or None once it has queued a round's work.
Steps = Generator["concurrent.futures.Future[Any] | None", None, T]

#: A task that waits for a panel looks this often whether it has been taken back.
_LOOK_SECONDS = 0.05
#: The scheduler is asked this often whether a task that was set aside is still to run.
_ASK_SECONDS = 0.5
_STILL_TO_RUN = ("waiting", "queued", "no-worker", "processing")
#: The attribute of a worker that holds its tasks that were set aside.
SET_ASIDE = "dask-gemm-mp-set-aside"


class _SetAside(NamedTuple):
    steps: Steps[Any]
    awaited: concurrent.futures.Future[Any] | None


class _Run:
    """The run of a task on a worker."""

    def __init__(self, worker: Worker, key: Key) -> None:
        self.worker = worker
        self.key = key
        self.set_aside: dict[Hashable, _SetAside] = vars(worker).setdefault(SET_ASIDE, {})
        self._state = worker.state.tasks[key]
        self._id = self._state.run_id

    @classmethod
    def current(cls) -> _Run | None:
        with suppress(ValueError, KeyError):  # This thread runs no task of a worker.
            worker = get_worker()
            return cls(worker, worker.get_current_task())
        return None

    @property
    def is_taken_back(self) -> bool:
        """Whether the scheduler would now ignore its result."""
        is_closing = self.worker.status.name in ("closing", "closed", "failed")
        return is_closing or self._state.state == "cancelled" or self._state.run_id != self._id

    def put_aside(self, name: Hashable, task: _SetAside) -> None:
        memory.give_up_buffers()  # Its sums lie in this thread's buffers.
        self.set_aside[name] = task
        contextvars.Context().run(self.worker.loop.add_callback, self._drop_if_unwanted, name, task)

    async def _drop_if_unwanted(self, name: Hashable, task: _SetAside) -> None:
        """Free a task that was cancelled for good, or that has run on another worker."""
        with suppress(OSError, RuntimeError):  # The scheduler has gone, or the worker is closing.
            while self.set_aside.get(name) is task:
                states = await self.worker.scheduler.get_task_status(keys=[self.key])
                if states[self.key] not in _STILL_TO_RUN:
                    break
                await asyncio.sleep(_ASK_SECONDS)
        if self.set_aside.get(name) is task and self.set_aside.pop(name, None) is task:
            task.steps.close()


def run_to_end(name: Hashable, steps: Steps[T]) -> T:
    """Run `steps`, or go on with those of this `name` that were set aside here."""
    run = _Run.current()
    awaited = None
    if run is not None:
        steps, awaited = run.set_aside.pop(name, (steps, None))
    while True:
        if awaited is not None:
            _wait(awaited, run)
        if run is not None and run.is_taken_back:
            run.put_aside(name, _SetAside(steps, awaited))
            raise Reschedule
        awaited = None  # Its panel must not outlive its round.
        try:
            awaited = next(steps)
        except StopIteration as stop:
            result: T = stop.value
            return result
        if awaited is None and devices.current.get() == "gpu":
            # The round's panels are about to be freed, and its times are due on the live page.
            devices.synchronize()
            meter.count_gpu_times()


def _wait(future: concurrent.futures.Future[Any], run: _Run | None) -> None:
    """Wait until `future` is done, or the task is taken back."""
    with meter.timed_on_host("wait", "panels"):
        while not future.done() and not (run is not None and run.is_taken_back):
            concurrent.futures.wait([future], _LOOK_SECONDS)
