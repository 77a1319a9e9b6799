"""A worker's messages in flight over MPI, all driven from its event loop's thread.

A message is a header and then its frames. MPI keeps the order of what one rank sends another
under one tag, and the receiver takes frames in the order of their headers, so two tags serve any
number of messages. Every message is received, whether or not anyone still waits for it. Hence no
request is ever cancelled, and each buffer outlives its request.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from distributed.utils import nbytes

from dask_gemm_mp.runtime import serialize
from dask_gemm_mp.tile.devices import Array

Inbox = asyncio.Queue[list[Array]]

_HEADER, _FRAME = 0, 1
#: Counts have 32 bits before MPI 4, so a longer frame goes in pieces.
_PIECE = 2**30
#: A host frame below this many bytes goes inside the header.
_SMALL_FRAME = 1024

# Many MPIs move data only while they are called, but calling all the time takes a core from BLAS.
#: A test that takes this much CPU time has moved data, even if it completed nothing.
_WORKING_SECONDS = 20e-6
#: After any progress, calls follow each other at once for this long.
_EAGER_SECONDS = 200e-6
#: Then each pause is a tenth of the time without progress, up to this.
_LONGEST_PAUSE = 0.01
#: With nothing in flight, polls only find the messages of connections that have broken.
_IDLE_PAUSE = 0.5


class Link:
    """This rank's end of a communicator that nothing else uses.

    `job` tells this job's ranks from those of another. `guard` ends the job on an error, after
    which headers and frames would be out of step.
    """

    def __init__(
        self, comm: Any, job: str, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        from mpi4py import MPI

        self.job, self.rank, self.thread = job, comm.Get_rank(), threading.get_ident()
        #: Whether MPI reads and writes device memory.
        self.gpu_aware = False
        self._comm, self._guard, self._status = comm, guard, MPI.Status()
        self._inboxes: WeakValueDictionary[int, Inbox] = WeakValueDictionary()
        self._numbers = itertools.count()
        #: For each peer and kind, the open requests in order, and what to call after each. A
        #: request of mpi4py holds on to its buffer.
        self._queues: dict[tuple[int, str], deque[tuple[Any, Any]]] = defaultdict(deque)
        self._waiters, self._last_progress = 0, 0.0
        self._next_poll: asyncio.Handle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def open(self) -> tuple[int, Inbox]:
        """A new inbox and its number. Once it is dropped, so are the messages for it."""
        number, inbox = next(self._numbers), Inbox()
        self._inboxes[number] = inbox
        self._poll_soon()
        return number, inbox

    def send(
        self, rank: int, inbox: int, frames: Sequence[Array], gpu: list[bool]
    ) -> asyncio.Event:
        """Start to send 1-D frames of bytes, of which those marked in `gpu` come from a GPU."""
        sent, queue = asyncio.Event(), self._queues[rank, "out"]
        parts = [
            (nbytes(frame), from_gpu) if from_gpu or nbytes(frame) >= _SMALL_FRAME else bytes(frame)
            for frame, from_gpu in zip(frames, gpu, strict=True)
        ]
        with self._guard():
            # This send completes only once the peer has seen it, which `Job` needs in order to end.
            requests = [self._comm.issend((inbox, parts), rank, _HEADER)]
            requests += [self._comm.Isend(piece, rank, _FRAME) for piece in _pieces(frames, parts)]
        queue.extend((request, None) for request in requests[:-1])
        queue.append((requests[-1], sent.set))
        self._poll_soon()
        return sent

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Poll often while the block waits, though its message may not have shown up yet."""
        self._waiters += 1
        self._poll_soon()
        try:
            yield
        finally:
            self._waiters -= 1

    def poll(self) -> bool:
        """Let MPI work without waiting for any peer, and return whether anything moved."""
        with self._guard():
            start = time.thread_time()
            message = self._comm.improbe(tag=_HEADER, status=self._status)
            moved = time.thread_time() - start > _WORKING_SECONDS
            while message is not None:
                self._receive_header(message, self._status.Get_source())
                message, moved = self._comm.improbe(tag=_HEADER, status=self._status), True
            for key in list(self._queues):
                moved |= self._advance(key)
        return moved

    def _advance(self, key: tuple[int, str]) -> bool:
        queue, start = self._queues[key], time.thread_time()
        before = len(queue)
        while queue and queue[0][0].Test():
            if then := queue.popleft()[1]:
                then()
        if not queue:
            del self._queues[key]
        return len(queue) < before or time.thread_time() - start > _WORKING_SECONDS

    def _receive_header(self, message: Any, rank: int) -> None:
        header = bytearray(self._status.Get_count())
        then = partial(self._receive_frames, rank, header)
        self._queues[rank, "headers"].append((message.Irecv(header), then))

    def _receive_frames(self, rank: int, header: bytearray) -> None:
        from mpi4py import MPI

        number, parts = MPI.pickle.loads(header)
        frames = [
            bytearray(part)
            if isinstance(part, bytes)
            else serialize.empty_frame(*part, gpu_aware=self.gpu_aware)
            for part in parts
        ]
        queue = self._queues[rank, "frames"]
        queue.extend((self._comm.Irecv(x, rank, _FRAME), None) for x in _pieces(frames, parts))
        queue.append((MPI.Request(), partial(self._deliver, number, frames)))

    def _deliver(self, number: int, frames: list[Array]) -> None:
        if (inbox := self._inboxes.get(number)) is not None:
            inbox.put_nowait(frames)

    def _poll_soon(self) -> None:
        if self._next_poll is not None:
            self._next_poll.cancel()
        self._last_progress = time.perf_counter()
        self._next_poll = asyncio.get_running_loop().call_soon(self._keep_polling)

    def _keep_polling(self) -> None:
        if self.poll():
            self._last_progress = time.perf_counter()
        quiet = time.perf_counter() - self._last_progress
        if not (self.busy or self._waiters):
            pause = _IDLE_PAUSE
        else:
            pause = 0 if quiet < _EAGER_SECONDS else min(quiet / 10, _LONGEST_PAUSE)
        self._next_poll = asyncio.get_running_loop().call_later(pause, self._keep_polling)


def _pieces(frames: Sequence[Array], parts: Sequence[Any]) -> Iterator[Array]:
    """Views of what follows a header, in the order in which both ends post them."""
    for frame, part in zip(frames, parts, strict=True):
        if not isinstance(part, bytes):
            yield from (frame[start : start + _PIECE] for start in range(0, part[0], _PIECE))
