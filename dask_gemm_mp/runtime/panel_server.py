"""A worker's side of serving panels from the blocks that it holds.

It is a handler of the worker's own server, so it has the cluster's transport and its secret. It
takes none of the worker's threads, and does nothing slow on its event loop.
"""

from __future__ import annotations

import asyncio
import pickle
from collections import deque
from collections.abc import Sequence
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status
from distributed.protocol import to_serialize
from distributed.spill import SpillBuffer

from dask_gemm_mp.backend import panels
from dask_gemm_mp.backend.panels import MOST_SERVED, Panel
from dask_gemm_mp.tile import Block, devices

#: The name of the handler.
OPERATION = "gemm_mp_panel"
#: A block that was read from disk is kept this long, as the next steps mostly read it too.
_UNSPILLED_SECONDS = 2.0


class PanelServer:
    """Answers the requests of `pulling.Puller`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turns = asyncio.Semaphore(MOST_SERVED)
        #: The latest blocks that were read from disk. Dask finds them again while they live.
        self._unspilled: deque[Block] = deque(maxlen=2)
        self._forgetting: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, worker: Worker) -> PanelServer:
        """Return the worker's server, and start one if it has none. Any thread may call this."""
        if OPERATION not in worker.handlers:
            worker.handlers.setdefault(OPERATION, cls(worker).serve)
        handler: Any = worker.handlers[OPERATION]
        server: PanelServer = handler.__self__
        return server

    async def serve(self, comm: Comm, request: bytes, serializers: Any = None) -> Any:
        """Send a panel, or say that a block is not here. `request` has their keys and a `Panel`."""
        keys, panel = pickle.loads(request)
        async with self._turns:
            blocks = await self.read(keys)
            if blocks is None:
                return {"status": "missing"}
            block = await asyncio.to_thread(_cut_on_its_device, panel, blocks)
            del blocks
            self._worker.transfer_outgoing_bytes_total += block.nbytes
            await comm.write(
                {"status": "OK", "panel": to_serialize(block)}, serializers=serializers
            )
        return Status.dont_reply

    async def read(self, keys: Sequence[Key]) -> list[Block] | None:
        """Give the blocks of `keys`, or None if one is not on this worker."""
        data = self._worker.data
        blocks = []
        for key in keys:
            try:
                blocks.append(await self._read_one(key))
            except (KeyError, OSError) as error:
                if key not in data:
                    return None
                if isinstance(data, SpillBuffer) and key in data.fast:
                    blocks.append(data.fast[key])  # A task has just unspilled it.
                else:
                    # An OSError would read as a broken connection, and be retried for ever.
                    raise RuntimeError(
                        f"the spilled block {key} is unreadable: {error!r}"
                    ) from error
        return blocks

    async def _read_one(self, key: Key) -> Any:
        data = self._worker.data
        if isinstance(data, dict):
            return data[key]
        if not isinstance(data, SpillBuffer):
            return await asyncio.to_thread(data.__getitem__, key)  # It is dask-cuda's, say.
        if key in data.fast:
            return data.fast[key]
        # The block stays spilled. Taking it back would spill others, from the wrong thread.
        block = await asyncio.to_thread(data.slow.__getitem__, key)
        self._keep_for_a_while(block)
        return block

    def _keep_for_a_while(self, block: Any) -> None:
        if block not in self._unspilled:
            self._unspilled.append(block)
        if self._forgetting is not None:
            self._forgetting.cancel()
        loop = asyncio.get_running_loop()
        self._forgetting = loop.call_later(_UNSPILLED_SECONDS, self._unspilled.clear)


def start_serving(dask_worker: Worker) -> None:
    """Start the server on a worker that was handed blocks, but has run none of our tasks."""
    PanelServer.of(dask_worker)


def _cut_on_its_device(panel: Panel, blocks: Sequence[Block]) -> Block:
    """This runs in a thread, with a context of its own."""
    if not any(block.device == "gpu" for block in blocks):
        devices.current.set("cpu")
        return panels.cut(panel, blocks)
    devices.current.set("gpu")
    with devices.on_copy_stream():
        return panels.cut(panel, [block.on("gpu") for block in blocks])
