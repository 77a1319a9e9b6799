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

from dask_gemm_mp.backend import cuda
from dask_gemm_mp.backend.machine import CPU, GPUS, Device, Machine, gpu_named
from dask_gemm_mp.backend.methods import METHODS
from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.runtime import imports, serialize
from dask_gemm_mp.settings import DEFAULTS, count_setting, setting
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.placement import BlockSize, Grid, Layout, fit_grid

DEVICES = ("auto", "cpu", "gpu")


@dataclass(frozen=True)
class Workers:
    """The workers that an array's blocks are dealt to."""

    machine: Machine
    device: str = "cpu"
    #: The workers' names, which outlive their addresses; none without a cluster.
    names: tuple[Hashable, ...] = ()
    #: The tasks that may run at once on the same cores, and so must share them.
    concurrent: int = 1
    #: On GPUs, the threads with which a task may draw or read tiles on the host.
    host_threads: int = 1
    #: Without a cluster, the GPU that was current in the caller's thread.
    ordinal: int | None = None

    def name_of(self, owner: int) -> Hashable | None:
        """The worker for an owner; None where there is no choice to make."""
        return self.names[owner % len(self.names)] if self.names else None

    def same_workers(self, other: Workers) -> bool:
        return (self.names, self.device) == (other.names, other.device)

    @property
    def block_size(self) -> BlockSize:
        machine = self.machine
        side = count_setting("block-side") * (4 if self.device == "gpu" else 1)
        # Whoever sets the side gets it, also in the results of products.
        tuned = setting("block-side") != DEFAULTS["block-side"]
        limit = (2 if tuned else 4) * side
        if (spare := machine.spare_memory) is not None:
            # A task holds about six blocks, and must leave as much again to what is stored. Tasks
            # share their worker's threads, so only a few of them have memory in use at a time.
            limit = max(1, min(limit, math.isqrt(spare // min(machine.threads, 4) // (14 * 8))))
        return BlockSize(min(side, limit), limit, limit if tuned else None)

    def layout(self, chunks: tuple[tuple[int, ...], ...], grid: Grid | None = None) -> Layout:
        grid = grid or fit_grid(self.machine.workers, (len(chunks[0]), len(chunks[1])))
        return Layout.cyclic(chunks, grid, self.block_size)


class _Gpu(NamedTuple):
    name: str
    memory: int
    formats: tuple[str, ...]  #: Those that it multiplies in.
    single_rate: float  #: Its rate in float32 over that in float64, without matrix cores.
    #: The methods whose rate is measured, each with its rate over float64's on this card.
    timed: tuple[tuple[str, float], ...] = ()
    bus_id: str = ""  #: Workers on one host that have the same one share the card.
    host_cores: int = 1  #: Those that its process can use.


class _Facts(NamedTuple):
    """What only a worker's own process can tell."""

    cores: tuple[object, ...]  #: Its host and its cores there, which other workers may share.
    gpu: _Gpu | None  #: For a GPU worker.
    gpu_fault: str | None = None  #: Why it cannot use the GPU that it was given.


_facts: weakref.WeakKeyDictionary[Client, dict[str, _Facts]] = weakref.WeakKeyDictionary()
_only: ContextVar[Collection[Hashable]] = ContextVar("dask_gemm_mp_only", default=())


@contextmanager
def only(names: Collection[Hashable]) -> Iterator[None]:
    """Deal the matrices and products made in the block to these workers, while any of them runs.

    They get no more cores than they have when the others work too.
    """
    previous = _only.set(names)
    try:
        yield
    finally:
        _only.reset(previous)


def live_client() -> Client | None:
    """The client that `compute()` would use, unless it is asynchronous."""
    scheduler = dask.config.get("scheduler", None)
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
    """The workers for `device`. With `pretend`, GPU work may be planned where there is no GPU."""
    if device not in DEVICES:
        raise ValueError(f"device must be 'auto', 'cpu' or 'gpu', not {device!r}")
    client = live_client()
    running = _running(client) if client is not None else []
    workers = _cluster_workers(running, device) if running else _local(device, grid, client is None)
    if device != "gpu" or workers.device == "gpu":
        return workers
    if not pretend:
        why = "the cluster has no GPU worker" if client else "this process has no GPU or no CuPy"
        raise RuntimeError(
            f"device='gpu' was asked for, but {why}; start mp.cluster(device='gpu'), "
            "give GPU workers the resource GPU=1, or leave device out"
        )
    machine = replace(workers.machine, threads=1, memory=None, device=_gpu_rates(None))
    return replace(workers, machine=machine, device="gpu")


def _local(device: str, grid: Grid | None, limited: bool) -> Workers:
    """This process. It is not `limited` where it stands in for a cluster that has no worker yet."""
    threads = dask.config.get("num_workers", None) or CPU_COUNT
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        threads = 1
    machine = Machine(1, threads, MEMORY_LIMIT if limited else None)
    ordinal = None
    if device == "gpu" and limited and devices.gpu_available():
        # Tasks run on other streams than the caller's, which may still be copying an operand.
        devices.synchronize()
        gpu, ordinal = _this_gpu(), devices.current_gpu()
        machine = Machine(1, 1, gpu.memory, _gpu_model(gpu))
    if grid is not None and grid != (1, 1):
        machine = Machine(grid[0] * grid[1], 1, None, machine.device)
    if machine.device is CPU:
        return Workers(machine, "cpu", (), threads)
    return Workers(machine, "gpu", (), threads, threads, ordinal)


def _running(client: Client) -> list[tuple[dict[str, Any], _Facts]]:
    """The running workers, in an order that later calls repeat."""
    infos = client.scheduler_info(n_workers=-1)["workers"]
    known = _facts.setdefault(client, {})
    if new := [address for address in infos if address not in known or known[address].gpu_fault]:
        known.update(client.run(_describe, workers=new, on_error="ignore"))
        if any(address not in known for address in new):
            imports.check_cluster(client)  # If that passes, those workers have just gone.
    alive = [({**info, "address": at}, known[at]) for at, info in infos.items() if at in known]
    alive = [(info, facts) for info, facts in alive if info["status"] in ("running", "paused")]
    return sorted(alive, key=lambda w: (len(str(w[0]["name"])), str(w[0]["name"])))


def hosts(client: Client) -> dict[Hashable, object]:
    """The host of each running worker, by its name. One host may have several addresses."""
    return {info["name"]: facts.cores[0] for info, facts in _running(client)}


def _cluster_workers(workers: list[tuple[dict[str, Any], _Facts]], device: str) -> Workers:
    sharing = Counter[object]()
    for info, facts in workers:
        sharing[facts.cores] += info["nthreads"]
    wanted = [worker for worker in workers if worker[0]["name"] in _only.get()] or workers
    concurrent = max(sharing.values())
    if device != "cpu":
        _check_gpus(wanted)
        if any(facts.gpu for _, facts in wanted):
            return _gpu_workers(wanted, [facts for _, facts in workers], concurrent)
    chosen = [info for info, facts in wanted if not facts.gpu] or [info for info, _ in wanted]
    threads = max(info["nthreads"] for info in chosen)
    memory = min(filter(None, (info["memory_limit"] for info in chosen)), default=None)
    names = tuple(info["name"] for info in chosen)
    return Workers(Machine(len(chosen), threads, memory), "cpu", names, concurrent)


def _check_gpus(workers: list[tuple[dict[str, Any], _Facts]]) -> None:
    for info, facts in workers:
        if facts.gpu_fault:
            raise RuntimeError(
                f"worker {info['name']} cannot use its GPU ({facts.gpu_fault}); mend or close that "
                "worker, or give it the resource GPU=0 to use its CPUs"
            )


def _gpu_workers(
    wanted: list[tuple[dict[str, Any], _Facts]], everyone: list[_Facts], concurrent: int
) -> Workers:
    """Those of the `wanted` workers that have a GPU. Each runs one task on it at a time."""
    on_card = Counter((facts.cores[0], facts.gpu.bus_id) for facts in everyone if facts.gpu)
    on_cores = Counter(facts.cores for facts in everyone)
    chosen = [(info, facts, facts.gpu) for info, facts in wanted if facts.gpu]
    memory = min(gpu.memory // on_card[facts.cores[0], gpu.bus_id] for _, facts, gpu in chosen)
    host_threads = min(gpu.host_cores // on_cores[facts.cores] for _, facts, gpu in chosen)
    model = _gpu_model(*(gpu for _, _, gpu in chosen))
    machine = Machine(len(chosen), 1, memory, model, chosen[0][0]["address"].partition(":")[0])
    names = tuple(info["name"] for info, _, _ in chosen)
    return Workers(machine, "gpu", names, concurrent, max(1, host_threads))


def claim_gpu(worker: Worker | None = None) -> bool:
    """Whether `worker`, by default the running task's, may use a GPU. If so, blocks stay there."""
    try:
        worker = worker or get_worker()
    except ValueError:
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
    place = socket.gethostname(), cores()
    # Without CuPy, the GPU is meant for some other library.
    if not (_was_given_gpu(dask_worker) and find_spec("cupy")):
        return _Facts(place, None)
    try:
        with devices.using_gpu():
            gpu = _this_gpu()
    except Exception as error:
        # CuPy wraps a failed import in a page of advice.
        return _Facts(place, None, repr(error.__cause__ or error))
    devices.gpu_available.cache_clear()  # It may have been asked while the GPU was not usable.
    serialize.keep_blocks_on_gpu()
    return _Facts(place, gpu)


def _this_gpu() -> _Gpu:
    runtime = devices.library("gpu").cuda.runtime
    properties = runtime.getDeviceProperties(runtime.getDevice())
    formats = tuple(fmt.name for fmt in cuda.formats())
    name = properties["name"].decode()
    if runtime.is_hip:  # HIP does not tell. Only AMD's cards for data centres are fast in float64.
        single_rate = 2 if "instinct" in name.lower() else 32
    else:
        attribute = runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio
        single_rate = runtime.deviceGetAttribute(attribute, runtime.getDevice())
    timed = tuple((m.name, rate) for m in METHODS if (rate := m.timed_rate()))
    memory, bus_id = (
        int(properties["totalGlobalMem"]),
        runtime.deviceGetPCIBusId(runtime.getDevice()),
    )
    host_cores = min(CPU_COUNT, len(cores()))
    return _Gpu(name, memory, formats, single_rate, timed, bus_id, host_cores)


def _gpu_model(*cards: _Gpu) -> Device:
    """The first card's rates for the formats that it has, so that the plan names what runs.

    A timed method gets its rate on the card where it is slowest, if all cards have it.
    """
    model = _gpu_rates(cards[0])
    rates = {name: rate for name, rate in model.rates if name in cards[0].formats}
    for name, _ in cards[0].timed:
        rates[name] = min(dict(card.timed).get(name, 0) for card in cards)
    return replace(model, rates=tuple((name, rate) for name, rate in rates.items() if rate))


def _gpu_rates(gpu: _Gpu | None) -> Device:
    """The rates that the settings give, else those of `gpu`, else an H100's."""
    model = setting("gpu-model")
    if isinstance(model, dict):
        return Device.of("gpu", model)
    if model == "auto":
        return gpu_named(gpu.name, gpu.single_rate) if gpu else GPUS["h100"]
    if model not in GPUS:
        raise ValueError(
            f"the setting gemm-mp.gpu-model must be 'auto', a dict of rates by format, or one of "
            f"{', '.join(GPUS)}; not {model!r}"
        )
    return GPUS[model]
