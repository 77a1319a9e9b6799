"""The stage of a rehearsal: a real Dask cluster whose kernels and transfers are sleeps.

The scheduler and the workers are actors on one `Clock`, in a process apart from the client's.
Only products of dense matrices without C are staged.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import dask
from dask.sizeof import sizeof
from distributed import Client, Scheduler, Worker

from benchmarks import stand_ins
from benchmarks.clock import Actor, Clock
from benchmarks.network import Network, SlowComm
from benchmarks.stand_ins import Account, Rates, Running
from dask_gemm_mp import dashboard
from dask_gemm_mp.matrix import recipes
from dask_gemm_mp.product import graph
from dask_gemm_mp.runtime import gpu_cards, panel_server, workers

#: A worker keeps at most this many connections open, as all workers share one limit on files.
_CONNECTIONS = 16
_LOCAL = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# These settings turn off what watches an actor's process, which is shared here and holds no tiles.
# Spilling by the bytes that Dask manages stays on.
_UNWATCHED = {
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "1h",
}


class _StagedThreadPoolExecutor(ThreadPoolExecutor):
    """A worker's threads. A task's Python runs at once, and then it sleeps for what it owes.

    Dask tells a pool of threads by the name of its class.
    """

    def __init__(self, clock: Clock, account: Account) -> None:
        super().__init__(1)
        self._clock = clock
        self._account = account
        self._turn = asyncio.Lock()
        #: The seconds that updates have waited for panels.
        self.waited = 0.0

    async def run(self, func: Any, *args: Any) -> Any:
        outcome = func(*args)
        began = self._clock.time()
        with self._clock.skipping():
            if isinstance(update := outcome.get("result"), Running):
                async with self._turn if update.threaded else nullcontext():
                    result = await self._run_update(update)
                outcome |= {"result": result, "nbytes": sizeof(result), "type": type(result)}
            else:
                await self._pay(threaded=True)
        if "stop" in outcome:
            outcome["stop"] += self._clock.time() - began
        return outcome

    async def _run_update(self, update: Running) -> Any:
        while True:
            try:
                panel = next(update.steps)
            except StopIteration as stop:
                await self._pay(update.threaded)
                return stop.value
            await self._pay(update.threaded)
            if panel is not None:
                began = self._clock.time()
                await asyncio.wrap_future(panel)
                self.waited += self._clock.time() - began
                panel = None

    async def _pay(self, threaded: bool) -> None:
        seconds = self._account.owed * (1 if threaded else self._account.rates.threads)
        self._account.owed = 0.0
        if seconds:
            await asyncio.sleep(seconds)


class StagedWorker(Worker):
    """A worker with a node's threads and memory. Its answers take as long as their bytes would."""

    def __init__(self, scheduler: str, name: int, rates: Rates, crew: Crew) -> None:
        self.account = Account(rates)
        stand_ins.account.set(self.account)
        self.cores = _StagedThreadPoolExecutor(asyncio.get_running_loop(), self.account)
        super().__init__(
            scheduler,
            name=name,
            nthreads=rates.threads,
            executor=self.cores,
            connection_limit=_CONNECTIONS,
            **_LOCAL,
        )
        self._crew = crew
        crew.workers.append(self)
        self.handlers[panel_server.OPERATION] = _StagedPanelServer(self).serve
        # Dask would cut the limit to this machine's memory.
        self.memory_manager.memory_limit = rates.memory
        self.data.fast.n = dask.config.get("distributed.worker.memory.target") * rates.memory
        share = dask.config.get("distributed.worker.memory.transfer")
        self.state.transfer_incoming_bytes_limit = share * rates.memory
        # Dask doubles this limit for peers on the same host.
        self.transfer_outgoing_count_limit //= 2

    async def send(self, receiver: StagedWorker, nbytes: int) -> None:
        """Sleep for a transfer, while the receiver has a buffer for it."""
        receiver.account.hold(nbytes)
        await self._crew.network.carry(self.address, receiver.address, nbytes)
        receiver.account.hold(-nbytes)

    async def get_data(self, comm: Any, keys: Any, who: Any = None, serializers: Any = None) -> Any:
        nbytes = sum(getattr(self.data.get(key), "nbytes", 0) for key in keys)
        if nbytes:
            [receiver] = (worker for worker in self._crew.workers if worker.address == who)
            comm = SlowComm(comm, lambda _: self.send(receiver, nbytes))
        return await super().get_data(comm, keys, who, serializers)

    async def send_panel(self, message: dict[str, Any]) -> None:
        panel = message["panel"].data
        await asyncio.sleep(panel.cutting)
        await self.send(self._crew.workers[panel.receiver], panel.nbytes)

    def figures(self) -> dict[str, float]:
        account = self.account
        spilled = self.data.cumulative_metrics.get(("disk-write", "count"), 0)
        return {
            "seconds of arithmetic": account.arithmetic,
            "seconds of copies": account.copying,
            "seconds of serving": account.serving,
            "seconds of waiting for panels": self.cores.waited,
            "share of memory": account.peak / account.rates.memory,
            "spilled blocks": spilled,
        }


@dataclass
class Crew:
    """The workers, in the order of their names, and what connects them."""

    network: Network
    workers: list[StagedWorker]


class _StagedPanelServer(panel_server.PanelServer):
    async def serve(self, comm: Any, request: bytes, serializers: Any = None) -> Any:
        return await super().serve(SlowComm(comm, self._worker.send_panel), request, serializers)


def _describe(dask_worker: StagedWorker) -> Any:
    rates = dask_worker.account.rates
    gpu = rates.gpu and gpu_cards.Card(rates.gpu, rates.memory, ("float64", "float32"), 1.0)
    return workers._Facts((dask_worker.name,), gpu)


class _StagedScheduler(Scheduler):
    """A scheduler that notes when the first graph came after the latest call of `readings`."""

    actors: list[Actor]  #: Its own, and then the workers'.
    graph_came: float | None = None

    async def update_graph(self, *args: Any, **kwargs: Any) -> None:
        self.graph_came = self.graph_came or asyncio.get_running_loop().time()
        await super().update_graph(*args, **kwargs)


def readings(dask_scheduler: _StagedScheduler) -> tuple[float, list[float]]:
    """The virtual seconds since that graph came, and each actor's CPU time so far."""
    seconds = asyncio.get_running_loop().time() - (dask_scheduler.graph_came or math.nan)
    dask_scheduler.graph_came = None
    return seconds, [actor.cpu for actor in dask_scheduler.actors]


async def _run_cluster(pipe: Any, count: int, rates: Rates) -> None:
    async def create(kind: Any, *arguments: Any, **options: Any) -> Any:
        return await kind(*arguments, **options)

    dask.config.set(_UNWATCHED)
    actors = [Actor() for _ in range(1 + count)]
    scheduler = await actors[0].start(create(_StagedScheduler, port=0, **_LOCAL))
    scheduler.actors = actors
    crew = Crew(Network(rates.network, asyncio.get_running_loop()), [])
    for name, actor in enumerate(actors[1:]):
        await actor.start(create(StagedWorker, scheduler.address, name, rates, crew))
    gc.freeze()  # A real scheduler's heap has no workers in it.
    pipe.send(scheduler.address)
    await scheduler.finished()


def _serve(*arguments: Any) -> None:
    logging.disable(logging.WARNING)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    stand_ins.install()
    clock = Clock()
    clock.set_all_clocks()
    clock.run_until_complete(_run_cluster(*arguments))


@contextmanager
def staged_cluster(count: int, rates: Rates) -> Iterator[Client]:
    """A client of `count` staged workers. Graphs that are built inside the block hold sleeps."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, count, rates), daemon=True)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        theirs.close()
        client = stack.enter_context(Client(ours.recv()))
        client.wait_for_workers(count)
        dashboard.install(client)
        for module, name, stand_in in (
            (recipes, "load", stand_ins.load),
            (graph, "run_update", stand_ins.run_update),
            (workers, "_describe", _describe),
        ):
            stack.enter_context(mock.patch.object(module, name, stand_in))
        seen = workers.find_workers().machine
        assert (seen.workers, seen.threads, seen.memory) == (count, rates.threads, rates.memory)
        yield client
