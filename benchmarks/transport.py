"""Tiles over MPI against Dask's TCP, between the two workers of one job on this machine."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, Worker
from distributed.comm.tcp import TCP
from distributed.worker import get_data_from_worker

import dask_gemm_mp as mp
from benchmarks.harness import Figure, Timing, held, normal_pair, speed

#: The side of the float32 blocks that are swapped: 17 MB, and 151 MB, about a large panel's size.
SIDES = (2048, 6144)
_BYTES_OF_A_RUN = 6e8
_IDLE_SECONDS = 5


async def _listen_on_tcp(dask_worker: Worker) -> str:
    await dask_worker.listen("tcp-auth://127.0.0.1:0")
    return dask_worker.listeners[-1].contact_address


async def _fetch(sources: dict[str, Any], count: int, dask_worker: Worker) -> None:
    """Ask the peer for its block as a task's dependency is asked for, and keep the last copy."""
    address, key = sources[dask_worker.address]
    for _ in range(count):
        reply = await get_data_from_worker(dask_worker.rpc, [key], address)
    dask_worker.fetched = reply["data"][key]


def _checksum(block: Any) -> float:
    return float(sum(tile.data.sum(dtype=float) for tile in block.tiles.values()))


def _cpu(client: Client) -> float:
    return sum(client.run(time.process_time).values())


def _swaps(client: Client, side: int, repeat: int) -> dict[str, Any]:
    """For each transport, each run's seconds and CPU seconds, while both workers fetch at once."""
    matrix = held(mp.standard_normal((2 * side, side), side, "float32"))
    blocks = client.futures_of(matrix)
    holders = [client.who_has([block])[block.key][0] for block in blocks]
    exact = dict(zip(holders[::-1], client.gather(client.map(_checksum, blocks)), strict=True))
    count = round(_BYTES_OF_A_RUN / (matrix.nbytes / 2))
    addresses = {"mpi": {w: w for w in holders}, "tcp": client.run(_listen_on_tcp)}
    found: dict[str, Any] = {name: {"seconds": [], "cpu": []} for name in addresses}
    for run in range(1 + repeat):
        for name, address in addresses.items():
            sources = {
                other: (address[holder], block.key)
                for block, holder, other in zip(blocks, holders, holders[::-1], strict=True)
            }
            cpu, start = _cpu(client), time.perf_counter()
            client.run(_fetch, sources, count)
            if run:  # The first opens the connections and maps the memory.
                found[name]["seconds"].append(time.perf_counter() - start)
                found[name]["cpu"].append(_cpu(client) - cpu)
            sums = client.run(lambda dask_worker: _checksum(dask_worker.fetched))
            found[name]["error"] = max(abs(sums[w] / exact[w] - 1) for w in holders)
    return found | {"bytes": count * matrix.nbytes}


def _count_tcp_bytes(dask_worker: Worker) -> None:
    """Count all that this worker writes to any stream, the scheduler's included."""
    write, dask_worker.tcp_bytes = TCP.write, 0

    async def counted(*args: Any, **kwargs: Any) -> int:
        size = await write(*args, **kwargs)
        dask_worker.tcp_bytes += size
        return size

    TCP.write = counted


def _tcp_share(client: Client) -> float:
    a, b = normal_pair((4096, 4096), 512, "50D:50S")
    client.run(_count_tcp_bytes)
    with mp.profile() as profile:
        held(a @ b)
    return sum(client.run(lambda dask_worker: dask_worker.tcp_bytes).values()) / profile.bytes_moved


async def _idle_share() -> float:
    before = time.process_time()
    await asyncio.sleep(_IDLE_SECONDS)
    return (time.process_time() - before) / _IDLE_SECONDS


def _job(repeat: int) -> None:
    """What every rank runs."""
    options = {"dashboard_address": None, "silence_logs": logging.ERROR}
    with mp.cluster(mpi=True, threads_per_worker=1, **options) as client:
        found = {"swaps": {side: _swaps(client, side, repeat) for side in SIDES}}
        found["tcp share"] = _tcp_share(client)
        found["idle"] = max(client.run(_idle_share).values())
        print(json.dumps(found))


def _launch(repeat: int) -> dict[str, Any]:
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-iface", "lo"]
    job = ["-hosts", "127.0.0.1", "-n", "4", sys.executable, "-m", __name__, str(repeat)]
    variables = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
    variables |= {"MALLOC_ARENA_MAX": "1", "MPIEXEC_TIMEOUT": "600"}
    output = subprocess.check_output(
        [*mpiexec, *job], env=os.environ | variables, stdin=subprocess.DEVNULL
    )
    return json.loads(output)


def figures(found: dict[str, Any]) -> Iterator[Figure]:
    """The runs are short, so their medians count."""
    for side, swap in found["swaps"].items():
        size, moved = f"blocks of {4 * int(side) ** 2 / 1e6:.0f} MB", swap["bytes"]
        ours, peer = (
            Timing(statistics.median(run["seconds"]), run["error"], moved, run["seconds"], {})
            for run in (swap["mpi"], swap["tcp"])
        )
        cpu, peer_cpu = (float(np.median(swap[name]["cpu"])) for name in ("mpi", "tcp"))
        yield speed("transport", f"{size}, MPI against Dask's TCP", ours, peer, 1.7)
        yield Figure("transport", f"{size}, GB/s each way", moved / 2e9 / ours.seconds)
        yield Figure("transport", f"{size}, CPU time of TCP's", cpu / peer_cpu, at_most=0.4)
    yield Figure("transport", "a product's bytes over TCP", found["tcp share"], at_most=0.05)
    yield Figure("transport", "an idle worker's share of a core", found["idle"], at_most=0.02)


def against_tcp(repeat: int) -> Iterator[Figure]:
    return figures(_launch(3 * repeat))


if __name__ == "__main__":
    _job(int(sys.argv[1]))
