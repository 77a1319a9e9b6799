"""The stage of a rehearsal: a real Dask cluster whose kernels and transfers are sleeps.

The scheduler and the workers are actors on one `Clock`, in a process apart from the client's.
Only products of dense matrices without C are staged.
"""

from __future__ import annotations

import asyncio
import contextvars
import gc
import logging
import math
import multiprocessing
import resource
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import dask
import numpy as np
from distributed import Client, Scheduler, Worker, get_worker

from benchmarks.clock import Actor, Clock
from dask_gemm_mp import dashboard
from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.methods import FORMAT_OF
from dask_gemm_mp.matrix import block_tasks, recipes
from dask_gemm_mp.product import graph
from dask_gemm_mp.product.update import Work
from dask_gemm_mp.runtime import gpu_cards, workers
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, ITEMSIZES

#: The peers that a worker serves at once. On an 8x8 grid 14 ask, and Dask's default is 10.
CONNECTIONS = 64
_LOCAL = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# These settings turn off what watches a worker's process, which is shared here and holds no tiles.
_UNWATCHED = {
    **{f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")},
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "1h",
}


@dataclass(frozen=True)
class Rates:
    """What one worker has, and what it does in a second."""

    threads: int
    memory: int
    flops: float  #: In float32 BLAS, on all of its threads.
    copies: float  #: Bytes read plus bytes written, in conversions, copies and sums.
    network: float  #: Bytes sent, and as many received.
    gpu: str | None = None
    float64: float = 0.5  #: The rate of float64 BLAS over that of float32.


@dataclass(frozen=True, eq=False)
class Payload:
    """A stand-in for a block, with no values. Dask counts it at the block's size."""

    nbytes: int
    region: Region

    @property
    def itemsize(self) -> float:
        return self.nbytes / math.prod(self.region.shape)

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(eq=False)
class _Transfer:
    ends: tuple[tuple[str, str], tuple[str, str]]  #: ("out", sender) and ("in", receiver).
    left: float  #: The bytes that were still to go at the time `since`.
    done: asyncio.Event
    rate: float = 0.0
    since: float = 0.0
    timer: asyncio.TimerHandle | None = None


class Network:
    """A worker's sends share its rate evenly, as do its receives. The slower end sets the pace."""

    def __init__(self, rate: float, clock: Clock) -> None:
        self._rate = rate
        self._clock = clock
        self._at: dict[tuple[str, str], set[_Transfer]] = defaultdict(set)

    async def carry(self, sender: str, receiver: str, nbytes: int) -> None:
        transfer = _Transfer((("out", sender), ("in", receiver)), nbytes, asyncio.Event())
        # In an empty context, the CPU time of simulating the network is charged to no actor.
        self._clock.call_soon(self._depart, transfer, context=contextvars.Context())
        with self._clock.skipping():
            await transfer.done.wait()

    def _depart(self, transfer: _Transfer) -> None:
        for end in transfer.ends:
            self._at[end].add(transfer)
        self._share(transfer)

    def _arrive(self, transfer: _Transfer) -> None:
        for end in transfer.ends:
            self._at[end].remove(transfer)
        self._share(transfer)
        transfer.done.set()

    def _share(self, changed: _Transfer) -> None:
        """Work out new rates and arrival times for the transfers that meet `changed`."""
        now = self._clock.now
        for one in self._at[changed.ends[0]] | self._at[changed.ends[1]]:
            rate = self._rate / max(len(self._at[end]) for end in one.ends)
            if rate != one.rate:
                one.left -= one.rate * (now - one.since)
                one.rate = rate
                one.since = now
                if one.timer:
                    one.timer.cancel()
                one.timer = self._clock.call_at(now + one.left / rate, self._arrive, one)


class _SlowComm:
    """A connection that awaits ``delay()`` before it writes."""

    def __init__(self, comm: Any, delay: Any) -> None:
        self._comm = comm
        self._delay = delay

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, *args: Any, **kwargs: Any) -> Any:
        await self._delay()
        return await self._comm.write(*args, **kwargs)


class _StagedThreadPoolExecutor(ThreadPoolExecutor):
    """A worker's threads. A task's Python runs at once, and then it sleeps for what it owes.

    Dask tells a pool of threads by the name of its class.
    """

    def __init__(self, clock: Clock, on_start: Any) -> None:
        super().__init__(1)
        #: The results of the running tasks.
        self.making: list[object] = []
        self._on_start = on_start
        self._clock = clock
        self._all_threads = asyncio.Lock()
        self._turn = asyncio.Lock()
        self._owed: tuple[list[float], str] = [], ""

    def owe(self, seconds: list[float], on: str = "all") -> None:
        """Take "one" thread or "all" for these times. Other tasks get the threads in between.

        Tasks that take them "in turn" do not overlap each other at all.
        """
        self._owed = seconds, on

    async def run(self, func: Any, *args: Any) -> Any:
        self.owe([])
        result = func(*args)
        seconds, on = self._owed
        with self._clock.skipping():
            async with self._turn if on == "in turn" else nullcontext():
                self.making.append(made := result.get("result"))
                self._on_start()
                for step in seconds:
                    async with nullcontext() if on == "one" else self._all_threads:
                        await asyncio.sleep(step)
        self.making.remove(made)
        if seconds:
            result["stop"] += sum(seconds)
        return result


class StagedWorker(Worker):
    """A worker with a node's threads and memory. Its answers take as long as their bytes would."""

    def __init__(self, scheduler: str, name: int, rates: Rates, network: Network) -> None:
        self.cores = _StagedThreadPoolExecutor(asyncio.get_running_loop(), self.note_memory)
        super().__init__(
            scheduler, name=name, nthreads=rates.threads, executor=self.cores, **_LOCAL
        )
        self.rates = rates
        self._network = network
        self.peak_bytes = 0
        self.kernel_seconds = 0.0
        # Dask would cut the limit to this machine's memory.
        self.memory_manager.memory_limit = rates.memory
        share = dask.config.get("distributed.worker.memory.transfer")
        self.state.transfer_incoming_bytes_limit = share * rates.memory
        # Dask doubles this limit for peers on the same host.
        self.transfer_outgoing_count_limit //= 2

    async def get_data(self, comm: Any, keys: Any, who: Any = None, serializers: Any = None) -> Any:
        nbytes = sum(getattr(self.data.get(key), "nbytes", 0) for key in keys)
        if nbytes:
            comm = _SlowComm(comm, lambda: self._network.carry(self.address, who, nbytes))
        return await super().get_data(comm, keys, who, serializers)

    def handle_stimulus(self, *stimuli: Any) -> None:
        super().handle_stimulus(*stimuli)
        self.note_memory()

    def note_memory(self) -> None:
        """Update the peak. Unlike Dask, count running tasks' results and what is arriving too."""
        # A task that hands a payload on does not copy it.
        held = {id(x): getattr(x, "nbytes", 0) for x in (*self.data.values(), *self.cores.making)}
        total = sum(held.values()) + self.state.transfer_incoming_bytes
        self.peak_bytes = max(self.peak_bytes, total)


def _entries(region: Region, weights: Any) -> int:
    weights = np.broadcast_to(weights, region.numblocks)
    return int(np.array(region.rows.sizes) @ weights @ np.array(region.cols.sizes))


def _load(region: Region, codes: Any, *_: object) -> Payload:
    return Payload(_entries(region, ITEMSIZES[codes]), region)


def _itemsize(payloads: list[Payload]) -> float:
    return sum(x.nbytes for x in payloads) / sum(math.prod(x.region.shape) for x in payloads)


def _panel(region: Region, sources: Any, keep: Any, _: Any, copies: int, gate: object) -> Payload:
    worker = get_worker()
    nbytes = round(_itemsize(sources) * _entries(region, keep))
    worker.cores.owe([2 * nbytes / worker.rates.copies])
    return _count_transfers(Payload(nbytes, region), copies)


def _count_transfers(payload: Payload, copies: int, *gates: object) -> Payload:
    meter.count("bytes", "float32", copies * payload.nbytes)
    return payload


def _bytes_copied(region: Region, sources: list[Payload], itemsize: int) -> float:
    """The bytes read and written to make an operand. BLAS reads in place what one block has."""
    in_place = (
        x.itemsize == itemsize
        and region.rows.run_in(x.region.rows)
        and region.cols.run_in(x.region.cols)
        for x in sources
    )
    return 0 if any(in_place) else (_itemsize(sources) + itemsize) * math.prod(region.shape)


def _update(work: Work, a: Any, b: Any, earlier: Payload | None, gate: object) -> Payload:
    """Each step makes its operands and multiplies. The sum is zeroed, and added to `earlier`."""
    worker = get_worker()
    rates = worker.rates
    region = work.region
    formats = FORMAT_OF[work.methods]
    result = _load(region, formats.max(1))
    seconds = [0.0] * len(work.steps)
    for fmt, speed in (FLOAT32, 1), (FLOAT64, rates.float64):
        if area := _entries(region, (formats == fmt.code).mean(1)):
            for n, step in enumerate(work.steps):
                copied = _bytes_copied(Region(region.rows, step), a, fmt.itemsize)
                copied += _bytes_copied(Region(step, region.cols), b, fmt.itemsize)
                flops = 2 * area * step.length
                seconds[n] += flops / (speed * rates.flops) + copied / rates.copies
                meter.count("flops", fmt.name, flops)
    # Zeroing the sum is one pass over it. Adding `earlier` is two reads and a write more.
    passes = 1 if earlier is None else 4
    seconds[-1] += passes * result.nbytes / rates.copies
    if work.threaded:
        worker.cores.owe(seconds, "in turn")
    else:
        worker.cores.owe([sum(seconds) * rates.threads], "one")
    worker.kernel_seconds += sum(seconds)
    return result


def _update_and_finish(spec: object, c: object, *arguments: Any) -> Payload:
    return _update(*arguments)


def _finish(spec: Any, partials: list[Payload], c: object) -> Payload:
    worker = get_worker()
    result = _load(spec.region, spec.codes)
    worker.cores.owe([3 * len(partials) * result.nbytes / worker.rates.copies])
    return result


def _describe(dask_worker: StagedWorker) -> Any:
    rates = dask_worker.rates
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

    actors = [Actor(collects=True), *(Actor() for _ in range(count))]
    scheduler = await actors[0].start(create(_StagedScheduler, port=0, **_LOCAL))
    scheduler.actors = actors
    network = Network(rates.network, asyncio.get_running_loop())
    dask.config.set({**_UNWATCHED, "distributed.worker.connections.incoming": CONNECTIONS})
    for name, actor in enumerate(actors[1:]):
        await actor.start(create(StagedWorker, scheduler.address, name, rates, network))
    gc.freeze()  # A real scheduler's heap has no workers in it.
    pipe.send(scheduler.address)
    await scheduler.finished()


def _serve(*arguments: Any) -> None:
    logging.disable(logging.WARNING)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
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
            (recipes, "load", _load),
            (block_tasks, "panel", _panel),
            (block_tasks, "count_transfers", _count_transfers),
            (graph, "update", _update),
            (graph, "update_and_finish", _update_and_finish),
            (graph, "finish", _finish),
            (workers, "_describe", _describe),
        ):
            stack.enter_context(mock.patch.object(module, name, stand_in))
        seen = workers.find_workers().machine
        assert (seen.workers, seen.threads, seen.memory) == (count, rates.threads, rates.memory)
        yield client
