"""Running the graphs of one call, on Dask's threads or on a cluster."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Hashable
from concurrent.futures import CancelledError
from typing import Any

from dask.typing import Key
from distributed import Future

from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.runtime.task import Layer
from dask_gemm_mp.runtime.workers import Workers, live_client


class Session:
    """The workers of one call, and what it has left on them."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.client = live_client()
        #: Whether data has been sent that no task can make again.
        self.has_sent = False
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    @functools.cached_property
    def _addresses(self) -> dict[Hashable, str]:
        assert self.client is not None
        infos = self.client.scheduler_info(n_workers=-1)["workers"]
        return {info["name"]: address for address, info in infos.items()}

    def new_layer(self) -> Layer:
        return Layer(uuid.uuid4().hex, self.workers)

    def send(self, value: Any, owner: int) -> Future[Any]:
        """Put `value` on the cluster's worker at a position. It is lost if that worker dies."""
        assert self.client is not None
        self.has_sent = True
        address = self._addresses.get(self.workers.name_of(owner))
        try:
            [future] = self.client.scatter([value], workers=address, hash=False)
        except (KeyError, OSError) as error:
            raise CancelledError(f"worker {address} left while it was being sent rows") from error
        self._futures.add(future)
        return future  # type: ignore[no-any-return]

    def persist(self, layer: Layer, keys: list[Key]) -> list[Any]:
        """Compute `keys`. A cluster gives their futures at once, and threads give their values."""
        graph = layer.graph(f"pairs-{layer.token}")
        if self.client is None:
            return fetch(graph, keys, fuse=False)
        futures = fetch(graph, keys, fuse=False, sync=False)
        self._futures.update(futures)
        return futures

    def gather(self, results: list[Any]) -> list[Any]:
        """Wait for results of `persist`, show how many are done, and return their values."""
        if self.client is None:
            return results
        with progress.track(results):
            return self.client.gather(results)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Free the workers, though the traceback of an error may still refer to the futures."""
        for future in list(self._futures):
            future.release()
