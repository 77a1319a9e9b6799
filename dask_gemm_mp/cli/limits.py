"""What limits a product on this cluster: one worker's BLAS, the transport, tiles and memory."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from distributed import Client, Worker, futures_of
from distributed.comm import parse_address
from distributed.worker import get_data_from_worker

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.backend import interface
from dask_gemm_mp.cli.cases import Case, Study, bytes_per_entry, shares
from dask_gemm_mp.cli.sweep import Rates, persisted, release
from dask_gemm_mp.display import text
from dask_gemm_mp.runtime.task import Pin, PinnedTask
from dask_gemm_mp.runtime.workers import Workers, find_workers, only
from dask_gemm_mp.tile import devices, parallel
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format

#: A rate is the best of this many tries, of which the first also connects or loads.
_TRIES = 3
#: Dask's default share of a worker's memory at which it starts to spill.
_SPILLS_AT = 0.6
#: Planning and scheduling even a small product take some hundredths of a second.
_LEAST_SECONDS = 0.25


def measure(client: Client, device: str, largest: Case) -> Rates:
    """The rates of the first worker of a case, and to its last, which is on another node if any."""
    infos = client.scheduler_info(n_workers=-1)["workers"]
    address = {info["name"]: address for address, info in infos.items()}[largest.workers[0]]
    with only({largest.workers[0], largest.workers[-1]}):
        pair = find_workers(device)
        threads = 1 if pair.device == "gpu" else pair.machine.threads
        pin = Pin(largest.workers[0], pair.device, pair.concurrent, threads=threads)
        side = max(1, pair.block_size.side // 2)
        blas = client.submit(_blas_rates, pin, side, workers=[address], pure=False).result()
        rate = _swap_rate(client, pair) if pair.names[1:] else None
    return Rates(blas, parse_address(address)[0], rate)


def _blas_rates(pin: Pin, side: int) -> dict[str, float]:
    """On a worker: its Gflop/s in plain GEMMs, with the threads and device that our tasks get."""
    tasks = (PinnedTask(f.name, _blas_rate, f, side, pin=pin) for f in (FLOAT64, FLOAT32))
    return {str(task.key): task() for task in tasks}


def _blas_rate(fmt: Format, side: int) -> float:
    a = devices.move(np.random.default_rng(0).standard_normal((side, side), fmt.dtype))
    outs = [a.copy() for _ in range(parallel.current.get().number)]
    seconds = math.inf
    for _ in range(_TRIES):
        start = time.perf_counter()
        parallel.each(lambda out: interface.current().gemm(a, a, out, fmt), outs)
        if devices.current.get() == "gpu":
            devices.synchronize()
        seconds = min(seconds, time.perf_counter() - start)
    return 2e-9 * side**3 * len(outs) / seconds


def _swap_rate(client: Client, pair: Workers) -> float:
    """The GB/s at which each of two workers fetches a block from the other, both at once."""
    side = pair.block_size.side
    blocks = persisted(standard_normal((side, 2 * side), side))
    holders = {key: held[0] for key, held in client.who_has(futures_of(blocks)).items()}
    both = list(set(holders.values()))
    if len(both) < 2:
        raise RuntimeError("cannot time the transport, as one worker holds both of its blocks")
    tries = [client.run(_fetch, list(holders.items()), workers=both) for _ in range(_TRIES)]
    release(client, [blocks])
    return 1e-9 * blocks.nbytes / 2 / min(float(max(seconds.values())) for seconds in tries)


async def _fetch(holders: Sequence[tuple[Any, str]], dask_worker: Worker) -> float:
    """The seconds of the call by which Dask gets a task's input from another worker."""
    ((key, peer),) = (held for held in holders if held[1] != dask_worker.address)
    start = time.perf_counter()
    reply = await get_data_from_worker(dask_worker.rpc, [key], peer, who=dask_worker.address)
    if reply["status"] != "OK" or key not in reply["data"]:
        raise RuntimeError(f"cannot time the transport, as the worker at {peer} is busy")
    return time.perf_counter() - start


def describe(rates: Rates, largest: Case) -> list[tuple[str, str]]:
    blas = ", ".join(f"{rate:,.1f} Gflop/s in {name}" for name, rate in rates.blas_gflops.items())
    moved = "unused, as there is one worker"
    if rates.transport_rate is not None:
        nodes = "two nodes" if largest.nodes > 1 else "one node"
        moved = f"{rates.transport_rate:.3g} GB/s each way between two workers on {nodes}"
    return [("BLAS", f"{blas}, on one worker"), ("transport", f"{rates.transport}, {moved}")]


def _blas_seconds(case: Case, rates: Rates, workers: Workers) -> float:
    """The time of a worker's arithmetic. A ``tol`` is taken to allow float32."""
    gflops = rates.blas_gflops
    # Narrower formats run as float32, or as much faster than float64 as the planner assumes.
    assumed = {name: gain * gflops["float64"] for name, gain in workers.machine.device.rates}
    known, formats = assumed | dict(gflops), shares("float32" if case.tol else case.arithmetic)
    work = sum(share / known.get(name, gflops["float32"]) for name, share in formats.items())
    return 2e-9 * case.size**3 * work / len(case.workers)


def needed_rate(case: Case, rates: Rates, workers: Workers) -> float:
    """The GB/s that bring a worker its panels of A and B in the time of its arithmetic."""
    # Each tile of A goes to the Q - 1 others in its row of the grid, and B's to P - 1.
    copies = sum(min(lines, case.tiles) - 1 for lines in case.grid)
    received = copies * bytes_per_entry(case.arithmetic) * case.size**2 / len(case.workers)
    return 1e-9 * received / _blas_seconds(case, rates, workers)


def verdicts(
    study: Study, cases: Sequence[Case], rates: Rates, workers: Workers
) -> Iterator[tuple[str, str]]:
    """For each number of workers in `cases`, what the transport must carry, and what idles them."""
    for count in dict.fromkeys(len(case.workers) for case in cases):
        own = [case for case in cases if len(case.workers) == count]
        case = max(own, key=lambda case: needed_rate(case, rates, workers))
        where = f"n = {case.size} on {text.counted(count, 'worker')}"
        if rates.transport_rate and (needed := needed_rate(case, rates, workers)):
            line = f"{where} needs {needed:.3g} GB/s for each at {case.label}"
            if (share := rates.transport_rate / needed) >= 1:
                yield "traffic", line
            else:
                advice = (
                    f"for at most {share:.0%} of the time; n = {case.size / share:.0f} would do"
                )
                yield "too slow", f"{line}, so the transport keeps them busy {advice}"
        if (seconds := min(_blas_seconds(one, rates, workers) for one in own)) < _LEAST_SECONDS:
            yield "too short", f"{where} takes BLAS {seconds:.2g} s, so Dask's overhead will show"
        if idle := count - math.prod(min(lines, case.tiles) for lines in case.grid):
            yield "too few", f"{where} leaves {idle} without a tile; give smaller --chunks"
        held = study.matrices * case.size**2 * max(map(bytes_per_entry, study.timed)) / count
        if (memory := workers.machine.memory) and held > _SPILLS_AT * memory:
            yield "too large", f"{where} fills {held / memory:.0%} of memory, so Dask will spill"
