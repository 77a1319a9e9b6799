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
from threadpoolctl import ThreadpoolController

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.backend import interface
from dask_gemm_mp.backend.cpu import int8
from dask_gemm_mp.cli.cases import Case, Study, bytes_per_entry, find_shares
from dask_gemm_mp.cli.sweep import Rates, persist_and_wait, release
from dask_gemm_mp.display import text
from dask_gemm_mp.runtime.task import Pin, PinnedTask
from dask_gemm_mp.runtime.workers import Workers, find_workers, use_only
from dask_gemm_mp.tile import devices, parallel
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format

#: A rate is the best of this many tries, because the first also opens connections or loads code.
_TRIES = 3
#: Dask's default share of a worker's memory at which it starts to spill.
_SPILLS_AT = 0.6
#: Planning and scheduling even a small product take some hundredths of a second.
_LEAST_SECONDS = 0.25
_BLAS_NAMES = {"openblas": "OpenBLAS", "mkl": "MKL", "blis": "BLIS", "flexiblas": "FlexiBLAS"}


def measure(client: Client, device: str, largest: Case) -> Rates:
    """Measure BLAS on the first worker of `largest`, and the transport from there to its last.

    The last worker is on another node if the case has several.
    """
    first = largest.workers[0]
    last = largest.workers[-1]
    infos = client.scheduler_info(n_workers=-1)["workers"]
    address_of = {info["name"]: address for address, info in infos.items()}
    address = address_of[first]
    with use_only({first, last}):
        pair = find_workers(device)
        threads = 1 if pair.device == "gpu" else pair.machine.threads
        pin = Pin(first, pair.device, pair.concurrent, threads=threads)
        side = max(1, pair.block_size.side // 2)
        blas = client.submit(_measure_blas, pin, side, workers=[address], pure=False).result()
        transport_rate = _measure_transport(client, pair) if len(pair.names) > 1 else None
    scheme, _ = parse_address(address)
    kernels = _find_kernels(client, [address_of[name] for name in largest.workers], pair)
    return Rates(blas, scheme, transport_rate, kernels)


def _find_kernels(client: Client, addresses: list[str], workers: Workers) -> dict[str, str]:
    """What multiplies floats and int8 on these workers. Where they differ, each kind is named."""
    if workers.device == "gpu":
        return dict.fromkeys(_KERNELS, f"cuBLAS, {workers.machine.device.name}")
    answers = {kind: client.run(ask, workers=addresses) for kind, ask in _KERNELS.items()}
    return {kind: " / ".join(sorted(set(found.values()))) for kind, found in answers.items()}


def _describe_blas() -> str:
    """This process's BLAS and the kernel that it chose, such as "OpenBLAS, SkylakeX"."""
    names = set()
    for library in ThreadpoolController().select(user_api="blas").info():
        name = _BLAS_NAMES.get(library["internal_api"], library["internal_api"])
        kernel = library.get("architecture")
        names.add(f"{name}, {kernel}" if kernel else name)
    return " / ".join(sorted(names)) or "the system's BLAS"


_KERNELS = {"floats": _describe_blas, INT8.name: int8.describe}


def _measure_blas(pin: Pin, side: int) -> dict[str, float]:
    """This worker's Gflop/s in plain GEMMs, with the threads and device that our tasks get."""
    rates = {}
    for fmt in (FLOAT64, FLOAT32):
        task = PinnedTask(fmt.name, _measure_gemm, fmt, side, pin=pin)
        rates[fmt.name] = task()
    return rates


def _measure_gemm(fmt: Format, side: int) -> float:
    """The Gflop/s of all of this task's threads, while each runs a GEMM of its own."""
    a = devices.move(np.random.default_rng(0).standard_normal((side, side), fmt.dtype))
    outputs = [a.copy() for _ in range(parallel.current.get().number)]
    seconds = math.inf
    for _ in range(_TRIES):
        start = time.perf_counter()
        parallel.each(lambda out: interface.current().gemm(a, a, out, fmt), outputs)
        if devices.current.get() == "gpu":
            devices.synchronize()
        seconds = min(seconds, time.perf_counter() - start)
    return 2e-9 * side**3 * len(outputs) / seconds


def _measure_transport(client: Client, pair: Workers) -> float:
    """The GB/s at which each of two workers fetches a block from the other, both at once."""
    side = pair.block_size.side
    blocks = persist_and_wait(standard_normal((side, 2 * side), side))
    holders = [(key, held_by[0]) for key, held_by in client.who_has(futures_of(blocks)).items()]
    addresses = list({address for _, address in holders})
    if len(addresses) < 2:
        raise RuntimeError("cannot time the transport, as one worker holds both of its blocks")
    seconds = math.inf
    for _ in range(_TRIES):
        seconds_by_worker = client.run(_time_fetch, holders, workers=addresses)
        seconds = min(seconds, max(seconds_by_worker.values()))
    release(client, [blocks])
    return 1e-9 * blocks.nbytes / 2 / seconds


async def _time_fetch(holders: Sequence[tuple[Any, str]], dask_worker: Worker) -> float:
    """Time the fetching of the other worker's block, by the call that Dask uses for inputs."""
    [(key, peer)] = [(key, holder) for key, holder in holders if holder != dask_worker.address]
    start = time.perf_counter()
    reply = await get_data_from_worker(dask_worker.rpc, [key], peer, who=dask_worker.address)
    if reply["status"] != "OK" or key not in reply["data"]:
        raise RuntimeError(f"cannot time the transport, as the worker at {peer} is busy")
    return time.perf_counter() - start


def describe(rates: Rates, largest: Case) -> list[tuple[str, str]]:
    blas = ", ".join(f"{rate:,.1f} Gflop/s in {name}" for name, rate in rates.blas_gflops.items())
    if rates.transport_rate is None:
        speed = "unused, as there is one worker"
    else:
        nodes = "two nodes" if largest.nodes > 1 else "one node"
        speed = f"{rates.transport_rate:.3g} GB/s each way between two workers on {nodes}"
    return [
        ("BLAS", f"{blas}, on one worker"),
        *rates.kernels.items(),
        ("transport", f"{rates.transport}, {speed}"),
    ]


def _estimate_blas_seconds(case: Case, rates: Rates, workers: Workers) -> float:
    """The time of one worker's arithmetic. A ``tol`` is assumed to allow float32."""
    measured = rates.blas_gflops
    # A format that was not measured has the speed-up over float64 that the planner assumes for it.
    # If the planner has none, the format runs as float32.
    gflops = {name: speedup * measured["float64"] for name, speedup in workers.machine.device.rates}
    gflops.update(measured)
    shares = find_shares("float32" if case.tol else case.arithmetic)
    seconds_per_gflop = sum(
        share / gflops.get(name, measured["float32"]) for name, share in shares.items()
    )
    return 2e-9 * case.size**3 * seconds_per_gflop / len(case.workers)


def _find_used_grid(case: Case) -> tuple[int, int]:
    """The numbers of rows and columns of the grid that hold any tile."""
    rows, columns = case.grid
    return min(rows, case.tiles), min(columns, case.tiles)


def estimate_needed_rate(case: Case, rates: Rates, workers: Workers) -> float:
    """The GB/s that bring a worker its panels of A and B in the time of its arithmetic."""
    # On a P x Q grid, each tile of A goes to Q - 1 other workers, and each tile of B to P - 1.
    p, q = _find_used_grid(case)
    copies = (q - 1) + (p - 1)
    received = copies * bytes_per_entry(case.arithmetic) * case.size**2 / len(case.workers)
    return 1e-9 * received / _estimate_blas_seconds(case, rates, workers)


def diagnose(
    study: Study, cases: Sequence[Case], rates: Rates, workers: Workers
) -> Iterator[tuple[str, str]]:
    """Yield labelled lines that say what will limit the rate, for each number of workers."""
    for count in dict.fromkeys(len(case.workers) for case in cases):
        step = [case for case in cases if len(case.workers) == count]
        # The cases of a step differ only in their mix. This one needs the fastest transport.
        case = max(step, key=lambda case: estimate_needed_rate(case, rates, workers))
        subject = f"n = {case.size} on {text.format_count(count, 'worker')}"

        needed = estimate_needed_rate(case, rates, workers)
        if rates.transport_rate and needed:
            yield _judge_traffic(subject, case, needed, rates.transport_rate)

        seconds = min(_estimate_blas_seconds(each, rates, workers) for each in step)
        if seconds < _LEAST_SECONDS:
            yield "too short", f"{subject} takes BLAS {seconds:.2g} s, so Dask's overhead will show"

        idle = count - math.prod(_find_used_grid(case))
        if idle:
            yield "too few", f"{subject} leaves {idle} without a tile; give smaller --chunks"

        held = study.entry_bytes * case.size**2 / count
        memory = workers.machine.memory
        if memory and held > _SPILLS_AT * memory:
            yield "too large", f"{subject} fills {held / memory:.0%} of memory, so Dask will spill"


def _judge_traffic(subject: str, case: Case, needed: float, available: float) -> tuple[str, str]:
    line = f"{subject} needs {needed:.3g} GB/s for each at {case.label}"
    share = available / needed
    if share >= 1:
        return "traffic", line
    # The arithmetic grows as n³ and the traffic as n², so the needed rate falls as 1/n.
    advice = f"for at most {share:.0%} of the time; n = {case.size / share:.0f} would do"
    return "too slow", f"{line}, so the transport keeps them busy {advice}"
