"""Dask's comm backend ``mpi://``: TCP, except for large messages between the workers of one job.

Those go over MPI, and the TCP stream only says when one is next. Every other peer gets exactly
``tcp-auth://``, whose challenge all must pass. MPI4Dask (Shafi and others) first put MPI behind
Dask's comm API.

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
from dask_gemm_mp.tile.devices import Array, beside_tasks, device_of
from dask_gemm_mp.transport.auth_comm import AuthBackend, AuthComm, AuthConnector, AuthListener
from dask_gemm_mp.transport.mpi_link import Inbox, Link

SCHEME = "mpi"
#: A message of fewer bytes arrives sooner over the stream, which wakes its reader.
_LARGE_MESSAGE = 2**15
#: How long the last message of a closed connection may take to arrive.
_GRACE_SECONDS = 1

T = TypeVar("T")


def register(link: Link | None) -> None:
    """Let this process reach ``mpi://`` addresses: through `link` if it is a worker's."""
    registry.backends[SCHEME] = MPIBackend()
    MPIComm.link = link


class MPIComm(AuthComm):
    link: ClassVar[Link | None] = None
    _inbox: Inbox

    def handshake_info(self) -> dict[str, Any]:
        info, link = super().handshake_info(), self.link
        # A task may run an event loop of its own, on a thread that must not call MPI.
        if link is not None and link.thread == threading.get_ident():
            number, self._inbox = link.open()
            info[SCHEME] = (link.job, link.rank, number)
        return info

    def _shared_link(self) -> Link | None:
        """The link, once the handshake has shown that the peer is a worker of the same job."""
        own, peer = self.local_info.get(SCHEME), self.remote_info.get(SCHEME)
        return self.link if own and peer and own[0] == peer[0] else None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        if (link := self._shared_link()) is None:
            return await super().write(msg, serializers, on_error)
        frames = await self._to_frames(msg, serializers, on_error)
        size, gpu = sum(map(nbytes, frames)), [device_of(frame) == "gpu" for frame in frames]
        if size < _LARGE_MESSAGE and not any(gpu):
            return await TCP.write(self, frames)
        if any(gpu) and not link.gpu_aware:
            frames = await offload(serialize.pinned_copies, frames)
        elif any(gpu):
            with beside_tasks():
                pass  # MPI needs the GPU's context on this thread, and this call makes it current.
        _, rank, inbox = self.remote_info[SCHEME]
        # Nothing may suspend between these two, or another write could get ahead on one path.
        await TCP.write(self, None)
        sent = link.send(rank, inbox, frames, gpu)
        await self._while_open(link, sent.wait)
        return size

    async def read(self, deserializers: Any = None) -> Any:
        if (link := self._shared_link()) is None:
            return await super().read(deserializers)
        small = await TCP.read(self)
        if small is None:
            frames = await self._while_open(link, self._inbox.get)
        else:
            frames = [bytearray(frame) for frame in small]  # As over TCP, arrays are writable.
        return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)

    def abort(self) -> None:
        super().abort()
        self._inbox = Inbox()  # This frees what has come, and the link drops what is yet to come.

    async def _to_frames(self, msg: Any, serializers: Any, on_error: str) -> list[Array]:
        """Whole and uncompressed frames, as Dask would copy split ones to merge them."""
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

    async def _while_open(self, link: Link, wait: Callable[[], Awaitable[T]]) -> T:
        """The result of `wait`, unless the stream closes. MPI itself never reports a lost peer."""
        try:
            with link.awaited():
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
