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
from dask_gemm_mp.runtime.serialize import Frame

Inbox = asyncio.Queue[list[Frame]]
#: A header has an entry for each frame. That is the bytes of a small frame. For any other, it is
#: the frame's length and whether it comes from a GPU.
_Entry = bytes | tuple[int, bool]
#: An open request of MPI, and what to call when it completes.
_Pending = tuple[Any, Callable[[], None] | None]

_HEADER_TAG = 0
_FRAME_TAG = 1
#: Counts have 32 bits before MPI 4, so a frame of more bytes goes in pieces.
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

        self.job = job
        self.rank: int = comm.Get_rank()
        #: The only thread that may call MPI.
        self.thread = threading.get_ident()
        #: Whether MPI reads and writes device memory.
        self.gpu_aware = False
        self._comm = comm
        self._guard = guard
        self._status = MPI.Status()
        self._inboxes: WeakValueDictionary[int, Inbox] = WeakValueDictionary()
        self._inbox_numbers = itertools.count()
        #: The open requests, in order, for each peer and kind: "out", "headers" or "frames". A
        #: request of mpi4py holds on to its buffer.
        self._queues: dict[tuple[int, str], deque[_Pending]] = defaultdict(deque)
        self._waiters = 0
        self._last_progress = 0.0
        self._next_poll: asyncio.Handle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def open(self) -> tuple[int, Inbox]:
        """Make an inbox, and return its number and it. Messages for a dropped inbox are lost."""
        number = next(self._inbox_numbers)
        inbox = Inbox()
        self._inboxes[number] = inbox
        self._poll_soon()
        return number, inbox

    def send(
        self, rank: int, inbox: int, frames: Sequence[Frame], gpu: list[bool]
    ) -> asyncio.Event:
        """Start to send 1-D frames of bytes, of which those marked in `gpu` come from a GPU.

        It returns an event that is set when the whole message has gone.
        """
        sent = asyncio.Event()
        queue = self._queues[rank, "out"]
        entries = [
            _make_entry(frame, from_gpu) for frame, from_gpu in zip(frames, gpu, strict=True)
        ]
        with self._guard():
            # This send completes only once the peer has seen it, which `Job` needs in order to end.
            requests = [self._comm.issend((inbox, entries), rank, _HEADER_TAG)]
            for piece in _cut_pieces(frames, entries):
                requests.append(self._comm.Isend(piece, rank, _FRAME_TAG))
        queue.extend((request, None) for request in requests[:-1])
        queue.append((requests[-1], sent.set))
        self._poll_soon()
        return sent

    @contextmanager
    def expect_message(self) -> Iterator[None]:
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
            message = self._comm.improbe(tag=_HEADER_TAG, status=self._status)
            moved = time.thread_time() - start > _WORKING_SECONDS
            while message is not None:
                self._receive_header(message, self._status.Get_source())
                moved = True
                message = self._comm.improbe(tag=_HEADER_TAG, status=self._status)
            for key in list(self._queues):
                moved |= self._advance(key)
        return moved

    def _advance(self, key: tuple[int, str]) -> bool:
        """Finish the completed requests at the front of a queue. Return whether data moved."""
        queue = self._queues[key]
        start = time.thread_time()
        before = len(queue)
        while queue:
            request, on_completion = queue[0]
            if not request.Test():
                break
            queue.popleft()
            if on_completion is not None:
                on_completion()
        if not queue:
            del self._queues[key]
        return len(queue) < before or time.thread_time() - start > _WORKING_SECONDS

    def _receive_header(self, message: Any, rank: int) -> None:
        header = bytearray(self._status.Get_count())
        on_completion = partial(self._receive_frames, rank, header)
        self._queues[rank, "headers"].append((message.Irecv(header), on_completion))

    def _receive_frames(self, rank: int, header: bytearray) -> None:
        from mpi4py import MPI

        number, entries = MPI.pickle.loads(header)
        frames = [self._make_frame(entry) for entry in entries]
        queue = self._queues[rank, "frames"]
        for piece in _cut_pieces(frames, entries):
            queue.append((self._comm.Irecv(piece, rank, _FRAME_TAG), None))
        # A null request is always complete, so this delivers as soon as the pieces have come.
        queue.append((MPI.Request(), partial(self._deliver, number, frames)))

    def _make_frame(self, entry: _Entry) -> Frame:
        """Copy a small frame out of its header, or allocate room for a large one."""
        if isinstance(entry, bytes):
            return bytearray(entry)
        size, from_gpu = entry
        return serialize.empty_frame(size, from_gpu, gpu_aware=self.gpu_aware)

    def _deliver(self, number: int, frames: list[Frame]) -> None:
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
        elif quiet < _EAGER_SECONDS:
            pause = 0
        else:
            pause = min(quiet / 10, _LONGEST_PAUSE)
        self._next_poll = asyncio.get_running_loop().call_later(pause, self._keep_polling)


def _make_entry(frame: Frame, from_gpu: bool) -> _Entry:
    size = nbytes(frame)
    if from_gpu or size >= _SMALL_FRAME:
        return size, from_gpu
    return bytes(frame)


def _cut_pieces(frames: Sequence[Frame], entries: Sequence[_Entry]) -> Iterator[Frame]:
    """Yield views of the frames that follow a header, in the order in which both ends post them."""
    for frame, entry in zip(frames, entries, strict=True):
        if isinstance(entry, bytes):
            continue
        size, _ = entry
        for start in range(0, size, _PIECE):
            yield frame[start : start + _PIECE]
