"""A running task's side of pulling panels from the workers that hold their blocks.

The blocks are dependencies of the task like any other. So Dask starts the task once they exist,
keeps them until it ends, and makes them again if they are lost. The scheduler plugin only keeps
Dask from sending them whole. The task then gets a `RemoteBlock` in place of each.
"""

from __future__ import annotations

import asyncio
import contextvars
import pickle
from collections import defaultdict
from collections.abc import Awaitable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Worker

from dask_gemm_mp.backend.panels import Panel
from dask_gemm_mp.runtime.panel_server import OPERATION, PanelServer, start_serving
from dask_gemm_mp.tile import Block

#: After a failure, a request is made again in these seconds, and then ever later up to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
#: While an answer is out, the scheduler is asked this often whether its sender is still there.
_DOUBT_SECONDS = 2.0


class Pulled(NamedTuple):
    """What a request gives: blocks that hold the panel's tiles."""

    own: list[Block]  #: Whole blocks that this worker holds.
    received: list[Block]  #: Panels that have travelled.


class Puller:
    """Fetches the panels of one task, on its worker's event loop."""

    def __init__(self, worker: Worker, keys: Collection[Key]) -> None:
        self._worker = worker
        self._keys = list(keys)
        #: The workers that hold each block, as the scheduler last told.
        self._holders: dict[Key, Sequence[str]] = {}
        self._asking = asyncio.Lock()
        self._requests = 0

    def pull(self, keys: Sequence[Key], panel: Panel) -> Future[Pulled]:
        """Start to fetch `panel` from the blocks `keys`. Any thread may call this."""
        loop = self._worker.loop.asyncio_loop  # type: ignore[attr-defined]
        # The request must not inherit the task's device, threads or meters.
        start = asyncio.run_coroutine_threadsafe
        return contextvars.Context().run(start, self.fetch(keys, panel), loop)

    async def fetch(self, keys: Sequence[Key], panel: Panel) -> Pulled:
        """Fetch `panel`. If a block has moved or is lost, this goes on until it is cancelled."""
        pulled = Pulled([], [])
        left = list(keys)
        pause = _FIRST_PAUSE
        while True:
            for address, held in (await self._group_by_holder(left)).items():
                if await self._ask(address, held, panel, pulled):
                    left = [key for key in left if key not in held]
            if not left:
                return pulled
            self._holders.clear()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _group_by_holder(self, keys: Sequence[Key]) -> dict[str, list[Key]]:
        """Choose a worker for each of `keys` that has one."""
        async with self._asking:
            if not self._holders:
                self._holders = await self._worker.scheduler.who_has(keys=self._keys)
        self._requests += 1
        groups = defaultdict(list)
        for key in keys:
            holders = self._holders.get(key, ())
            if self._worker.address in holders:
                groups[self._worker.address].append(key)
            elif holders:
                # Copies take turns, so that one that cannot be reached does not stop the task.
                groups[holders[self._requests % len(holders)]].append(key)
        return groups

    async def _ask(self, address: str, keys: list[Key], panel: Panel, pulled: Pulled) -> bool:
        """Add to `pulled` what one worker has of `panel`, and say whether that has worked."""
        worker = self._worker
        if address == worker.address:
            blocks = await PanelServer.of(worker).read(keys)
            pulled.own.extend(blocks or ())
            return blocks is not None
        peer = worker.rpc(address)
        try:
            request = getattr(peer, OPERATION)(request=pickle.dumps((keys, panel)))
            answer = await self._while_held(address, keys[0], request)
            if answer is None:  # This is Dask's answer for a handler that it does not know.
                nothing = pickle.dumps(())
                await peer.run(function=pickle.dumps(start_serving), args=nothing)
                return False
        except OSError:
            return False
        if answer["status"] != "OK":
            return False
        pulled.received.append(answer["panel"])
        return True

    async def _while_held(self, address: str, key: Key, request: Awaitable[Any]) -> Any:
        """Await `request`, unless the scheduler says that `address` no longer holds `key`.

        Dask would try for 30 s to connect to a dead worker, and wait for ever on a dead node.
        """
        answer = asyncio.ensure_future(request)
        try:
            while True:
                await asyncio.wait([answer], timeout=_DOUBT_SECONDS)
                if answer.done():
                    return answer.result()
                holders = await self._worker.scheduler.who_has(keys=[key])
                if address not in holders.get(key, ()):
                    raise OSError(f"{address} no longer holds {key}")
        finally:
            answer.cancel()


class RemoteBlock(NamedTuple):
    """A dependency of the running task that has stayed with its holder."""

    key: Key
    puller: Puller
