"""Finding out which workers there are: those of the live cluster, or this process."""

from __future__ import annotations

import math
import socket
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, Worker, get_worker
from distributed.system import MEMORY_LIMIT

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.runtime import imports, serialize
from dask_gemm_mp.runtime.gpu_cards import Card, describe_current_card, look_up_rates, model_cards
from dask_gemm_mp.settings import DEFAULTS, count_setting, setting
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.placement import BlockSize, Grid, Layout, fit_grid

DEVICES = ("auto", "cpu", "gpu")


@dataclass(frozen=True)
class Workers:
    """The workers that an array's blocks are dealt to."""

    machine: Machine
    device: str = "cpu"
    #: The workers' names, which outlive their addresses. Without a cluster there are none.
    names: tuple[Hashable, ...] = ()
    #: The number of tasks that may run at once on the same cores, and so must share them.
    concurrent: int = 1
    #: On GPUs, the threads with which a task may draw or read tiles on the host.
    host_threads: int = 1
    #: Without a cluster, the GPU that was current in the caller's thread.
    ordinal: int | None = None

    def name_of(self, owner: int) -> Hashable | None:
        """Return the worker at a position of the process grid, or None without a cluster."""
        return self.names[owner % len(self.names)] if self.names else None

    def same_workers(self, other: Workers) -> bool:
        return (self.names, self.device) == (other.names, other.device)

    @property
    def block_size(self) -> BlockSize:
        """How large a block, the group of tiles that one task works on, is for these workers."""
        side = count_setting("block-side")
        if self.device == "gpu":
            side *= 4
        # A user who sets the side gets it, also in the results of products.
        set_by_user = setting("block-side") != DEFAULTS["block-side"]
        limit = 2 * side if set_by_user else 4 * side
        spare_memory = self.machine.spare_memory
        if spare_memory is not None:
            # Tasks share their worker's threads, so only a few have memory in use at a time.
            bytes_per_task = spare_memory // min(self.machine.threads, 4)
            # A task holds about six blocks, and must leave as much again to what is stored. So
            # its share must have room for 14 square blocks of 8 bytes an entry.
            side_that_fits = math.isqrt(bytes_per_task // (14 * 8))
            limit = max(1, min(limit, side_that_fits))
        return BlockSize(min(side, limit), limit, limit if set_by_user else None)

    def layout(self, chunks: tuple[tuple[int, ...], ...], grid: Grid | None = None) -> Layout:
        """Deal tiles of sizes `chunks` to these workers, block-cyclically."""
        if grid is None:
            grid = fit_grid(self.machine.workers, (len(chunks[0]), len(chunks[1])))
        return Layout.cyclic(chunks, grid, self.block_size)


class _Facts(NamedTuple):
    """What only a worker's own process can tell."""

    #: The worker's host, and then its cores there. Workers with equal values share those cores.
    cores: tuple[object, ...]
    gpu: Card | None
    #: Why the worker cannot use the GPU that it was given.
    gpu_fault: str | None = None

    @property
    def host(self) -> object:
        return self.cores[0]


#: A running worker, as the scheduler's record of it and its own facts.
_Running = tuple[dict[str, Any], _Facts]

#: The facts of each client's workers, by address.
_facts: weakref.WeakKeyDictionary[Client, dict[str, _Facts]] = weakref.WeakKeyDictionary()
_only: ContextVar[Collection[Hashable]] = ContextVar("dask_gemm_mp_only", default=())


@contextmanager
def use_only(names: Collection[Hashable]) -> Iterator[None]:
    """Deal the matrices and products made in the block to these workers, while any of them runs.

    Each of them keeps the share of the cores that it has when all workers are in use.
    """
    previous = _only.set(names)
    try:
        yield
    finally:
        _only.reset(previous)


def live_client() -> Client | None:
    """Return the client that `compute()` would use, unless it is asynchronous."""
    scheduler = dask.config.get("scheduler", None)
    # The setting may be a client, its bound method `get`, or a name.
    client = getattr(scheduler, "__self__", scheduler)
    if not isinstance(client, Client):
        if scheduler not in (None, "dask.distributed", "distributed"):
            return None
        try:
            client = Client.current(allow_global=True)
        except ValueError:
            return None
    return client if client.status == "running" and not client.asynchronous else None


def find_workers(
    device: str = "auto", grid: Grid | None = None, *, pretend: bool = False
) -> Workers:
    """Find the workers for `device`. With `pretend`, GPU work may be planned without a GPU."""
    if device not in DEVICES:
        raise ValueError(f"device must be 'auto', 'cpu' or 'gpu', not {device!r}")
    client = live_client()
    running = _running(client) if client is not None else []
    if running:
        workers = _cluster_workers(running, device)
    else:
        workers = _local_workers(device, grid, awaits_cluster=client is not None)
    if device != "gpu" or workers.device == "gpu":
        return workers
    if not pretend:
        why = "the cluster has no GPU worker" if client else "this process has no GPU or no CuPy"
        raise RuntimeError(
            f"device='gpu' was asked for, but {why}; start mp.cluster(device='gpu'), "
            "give GPU workers the resource GPU=1, or leave device out"
        )
    machine = replace(workers.machine, threads=1, memory=None, device=look_up_rates(None))
    return replace(workers, machine=machine, device="gpu")


def _local_workers(device: str, grid: Grid | None, *, awaits_cluster: bool) -> Workers:
    """Describe this process as the only worker, or as a `grid` of them.

    With `awaits_cluster`, it stands in for a cluster that has no worker yet. Its own memory and
    GPU then say nothing about where the work will run.
    """
    threads = dask.config.get("num_workers", None) or CPU_COUNT
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        threads = 1
    machine = Machine(workers=1, threads=threads, memory=None if awaits_cluster else MEMORY_LIMIT)
    ordinal = None
    if device == "gpu" and not awaits_cluster and devices.gpu_available():
        # Tasks run on other streams than the caller's, which may still be copying an operand.
        devices.synchronize()
        card = describe_current_card()
        ordinal = devices.current_gpu()
        machine = Machine(workers=1, threads=1, memory=card.memory, device=model_cards(card))
    if grid is not None and grid != (1, 1):
        machine = Machine(workers=grid[0] * grid[1], threads=1, memory=None, device=machine.device)
    if machine.device.kind == "cpu":
        return Workers(machine, "cpu", concurrent=threads)
    return Workers(machine, "gpu", concurrent=threads, host_threads=threads, ordinal=ordinal)


def _running(client: Client) -> list[_Running]:
    """List the running workers, in an order that later calls repeat."""
    infos = client.scheduler_info(n_workers=-1)["workers"]
    known = _facts.setdefault(client, {})
    # A worker whose GPU was at fault is asked again, as that may have been mended.
    to_ask = [address for address in infos if address not in known or known[address].gpu_fault]
    if to_ask:
        known.update(client.run(_describe, workers=to_ask, on_error="ignore"))
        if any(address not in known for address in to_ask):
            # A worker that does not answer either lacks the package or has just gone.
            imports.check_cluster(client)
    running = [
        ({**info, "address": address}, known[address])
        for address, info in infos.items()
        if address in known and info["status"] in ("running", "paused")
    ]
    return sorted(running, key=_name_order)


def _name_order(worker: _Running) -> tuple[int, str]:
    """Sort shorter names first, so that worker 9 comes before worker 10."""
    info, _ = worker
    name = str(info["name"])
    return len(name), name


def find_hosts(client: Client) -> dict[Hashable, object]:
    """Map each running worker's name to its host. One host may have several addresses."""
    return {info["name"]: facts.host for info, facts in _running(client)}


def _cluster_workers(running: list[_Running], device: str) -> Workers:
    """Choose those of a cluster's workers that suit `device`."""
    threads_on_cores = Counter[object]()
    for info, facts in running:
        threads_on_cores[facts.cores] += info["nthreads"]
    concurrent = max(threads_on_cores.values())

    wanted = [(info, facts) for info, facts in running if info["name"] in _only.get()]
    if not wanted:
        wanted = running
    if device != "cpu":
        _check_gpus(wanted)
        if any(facts.gpu for _, facts in wanted):
            return _gpu_workers(wanted, [facts for _, facts in running], concurrent)
    return _cpu_workers(wanted, concurrent)


def _cpu_workers(wanted: list[_Running], concurrent: int) -> Workers:
    """Take the `wanted` workers that have no GPU. If all have one, take their CPUs."""
    chosen = [info for info, facts in wanted if not facts.gpu]
    if not chosen:
        chosen = [info for info, _ in wanted]
    limits = [info["memory_limit"] for info in chosen if info["memory_limit"]]
    machine = Machine(
        workers=len(chosen),
        threads=max(info["nthreads"] for info in chosen),
        memory=min(limits, default=None),
    )
    names = tuple(info["name"] for info in chosen)
    return Workers(machine, "cpu", names, concurrent)


def _check_gpus(workers: list[_Running]) -> None:
    for info, facts in workers:
        if facts.gpu_fault:
            raise RuntimeError(
                f"worker {info['name']} cannot use its GPU ({facts.gpu_fault}); mend or close that "
                "worker, or give it the resource GPU=0 to use its CPUs"
            )


def _gpu_workers(wanted: list[_Running], everyone: list[_Facts], concurrent: int) -> Workers:
    """Take the `wanted` workers that have a GPU. Each runs one task on it at a time."""
    workers_on_card = Counter((facts.host, facts.gpu.bus_id) for facts in everyone if facts.gpu)
    workers_on_cores = Counter(facts.cores for facts in everyone)
    infos = []
    cards = []
    memory_shares = []
    core_shares = []
    for info, facts in wanted:
        if card := facts.gpu:
            infos.append(info)
            cards.append(card)
            memory_shares.append(card.memory // workers_on_card[facts.host, card.bus_id])
            core_shares.append(card.host_cores // workers_on_cores[facts.cores])
    protocol = infos[0]["address"].partition(":")[0]
    machine = Machine(len(cards), 1, min(memory_shares), model_cards(*cards), protocol)
    names = tuple(info["name"] for info in infos)
    return Workers(machine, "gpu", names, concurrent, host_threads=max(1, min(core_shares)))


def claim_gpu(worker: Worker | None = None) -> bool:
    """Return whether `worker` may use a GPU, and if so keep the blocks that it receives there.

    By default the worker is that of the running task.
    """
    try:
        worker = worker or get_worker()
    except ValueError:  # This task is not on a worker.
        return devices.gpu_available()
    if not (_was_given_gpu(worker) and devices.gpu_available()):
        return False
    serialize.keep_blocks_on_gpu()
    return True


def _was_given_gpu(worker: Worker) -> bool:
    # dask-cuda sets no resource, so its plugins are the sign of its workers.
    from_dask_cuda = any(
        type(plugin).__module__.startswith("dask_cuda") for plugin in worker.plugins.values()
    )
    return bool(worker.state.total_resources.get("GPU", from_dask_cuda))


def _describe(dask_worker: Worker) -> _Facts:
    """Gather a worker's facts. This runs on the worker."""
    place = (socket.gethostname(), cores())
    # Without CuPy, the GPU is meant for some other library.
    if not (_was_given_gpu(dask_worker) and find_spec("cupy")):
        return _Facts(place, None)
    try:
        with devices.using_gpu():
            card = describe_current_card()
    except Exception as error:
        # CuPy wraps a failed import in a page of advice.
        return _Facts(place, None, gpu_fault=repr(error.__cause__ or error))
    devices.gpu_available.cache_clear()  # It may have been asked while the GPU was not usable.
    serialize.keep_blocks_on_gpu()
    return _Facts(place, card)
