"""Dask's comm backend ``mpi://``: TCP, except for large messages between the workers of one job.

Those go over MPI. In place of each, the TCP stream carries None, which keeps all messages in order.
Any other peer gets exactly ``tcp-auth://``, and every peer must pass its challenge. MPI4Dask (Shafi
and others) first put MPI behind Dask's comm API.

Dask finds the backend by an entry point, so a process outside the job needs no MPI.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from distributed.comm import CommClosedError, registry
from distributed.comm.tcp import TCP
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import ensure_memoryview, nbytes, offload

from dask_gemm_mp.runtime import serialize
from dask_gemm_mp.tile.devices import device_of, on_copy_stream
from dask_gemm_mp.transport.auth_comm import AuthBackend, AuthComm, AuthConnector, AuthListener
from dask_gemm_mp.transport.mpi_link import Inbox, Link

SCHEME = "mpi"
#: A message of fewer bytes arrives sooner over TCP, which wakes its reader. MPI must be polled.
_LARGE_MESSAGE = 2**15
#: How long the last message of a closed connection may take to arrive.
_GRACE_SECONDS = 1

T = TypeVar("T")


def register(link: Link | None) -> None:
    """Let this process reach ``mpi://`` addresses. Only a job's workers have a `link`."""
    registry.backends[SCHEME] = MPIBackend()
    MPIComm.link = link


class MPIComm(AuthComm):
    link: ClassVar[Link | None] = None
    _inbox: Inbox

    def handshake_info(self) -> dict[str, Any]:
        """Tell the peer our job, our rank, and the inbox that this connection reads from."""
        info = super().handshake_info()
        link = self.link
        # A task may run an event loop of its own, on a thread that must not call MPI.
        if link is not None and link.thread == threading.get_ident():
            number, self._inbox = link.open()
            info[SCHEME] = (link.job, link.rank, number)
        return info

    def _shared_link(self) -> Link | None:
        """Return the link if the handshake has shown that the peer is a worker of the same job."""
        own = self.local_info.get(SCHEME)
        peer = self.remote_info.get(SCHEME)
        if not own or not peer:
            return None
        own_job, _, _ = own
        peer_job, _, _ = peer
        return self.link if own_job == peer_job else None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        link = self._shared_link()
        if link is None:
            return await super().write(msg, serializers, on_error)
        frames = await self._to_frames(msg, serializers, on_error)
        size = sum(map(nbytes, frames))
        on_gpu = [device_of(frame) == "gpu" for frame in frames]
        if size < _LARGE_MESSAGE and not any(on_gpu):
            return await TCP.write(self, frames)
        if any(on_gpu) and not link.gpu_aware:
            frames = await offload(serialize.pinned_copies, frames)
        elif any(on_gpu):
            with on_copy_stream():
                pass  # MPI needs the GPU's context on this thread, and this call makes it current.
        _, rank, inbox = self.remote_info[SCHEME]
        # Nothing may suspend between these two, or another write could get ahead on one path.
        await TCP.write(self, None)
        sent = link.send(rank, inbox, frames, on_gpu)
        await self._wait_while_open(link, sent.wait)
        return size

    async def read(self, deserializers: Any = None) -> Any:
        link = self._shared_link()
        if link is None:
            return await super().read(deserializers)
        small_frames = await TCP.read(self)
        if small_frames is None:
            frames = await self._wait_while_open(link, self._inbox.get)
        else:
            # The copy makes the arrays writable, as they are over plain TCP.
            frames = [bytearray(frame) for frame in small_frames]
        return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)

    def abort(self) -> None:
        super().abort()
        self._inbox = Inbox()  # This frees what has come, and the link drops what is yet to come.

    async def _to_frames(self, msg: Any, serializers: Any, on_error: str) -> list[serialize.Frame]:
        """Serialize into whole, uncompressed frames. Dask would copy split ones to merge them."""
        peers = {"sender": self.local_info, "recipient": self.remote_info}
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers or (serialize.DEVICE_FAMILY, "dask", "pickle"),
            on_error=on_error,
            context={**peers, **self.handshake_options, "compression": None},
            frame_split_size=sys.maxsize,
        )
        return [f if device_of(f) == "gpu" else ensure_memoryview(f) for f in frames]

    async def _wait_while_open(self, link: Link, wait: Callable[[], Awaitable[T]]) -> T:
        """Await `wait()`, but raise if the stream closes. MPI itself never reports a lost peer."""
        try:
            with link.expect_message():
                while True:
                    was_closed = self.closed()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_GRACE_SECONDS):
                            return await wait()
                    if was_closed:
                        raise CommClosedError(f"in {self}: closed during a transfer over MPI")
        except BaseException:
            self.abort()  # Otherwise the next read would get this message.
            raise


class MPIConnector(AuthConnector):
    prefix = f"{SCHEME}://"
    comm_class = MPIComm


class MPIListener(AuthListener):
    prefix = f"{SCHEME}://"
    comm_class = MPIComm


class MPIBackend(AuthBackend):
    _connector_class = MPIConnector
    _listener_class = MPIListener
