"""Rehearse a product on many nodes, and print the result as JSON.

The planner, graph, scheduler and workers are real. Kernels and transfers are virtual sleeps.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import click
import numpy as np
from distributed import Client, wait

import dask_gemm_mp as mp
from benchmarks.harness import Figure, held, normal_pair
from benchmarks.stage import readings, staged_cluster
from benchmarks.stand_ins import Rates

SINGLE = "0D:100S"
HALF_AND_HALF = "50D:50S"
MIXES = SINGLE, HALF_AND_HALF


@dataclass(frozen=True)
class Node:
    """A node as the job scripts in docs/jobs use it."""

    workers: int
    tile: int
    rates: Rates

    def side(self, nodes: int, mix: str = SINGLE) -> int:
        """The n at which A, B and the result fill 40% of the memory of `nodes`."""
        itemsize = 4 + 4 * _float64_share(mix)
        entries = 0.4 * nodes * self.workers * self.rates.memory / (3 * itemsize)
        return self.tile * (math.isqrt(int(entries)) // self.tile)

    def ideal(self, mix: str) -> float:
        """The flops of one node: the paper's in float32, and what its formats cost in a mix."""
        share = _float64_share(mix)
        return self.workers * self.rates.flops / (1 - share + share / self.rates.float64)


def _float64_share(mix: str) -> float:
    return {SINGLE: 0.0, HALF_AND_HALF: 0.5}[mix]


#: The flops are the paper's on one node. The other rates are assumed.
NODES = {
    "fugaku": Node(1, 1024, Rates(48, 32 * 2**30, 4.0e12, 200e9, 5e9)),
    "frontier": Node(4, 2048, Rates(1, 64 * 2**30, 181.3e12 / 4, 1000e9, 10e9, "MI250X", 1)),
}
#: The least efficiency for each machine, number of nodes and mix that is rehearsed.
_CASES = {
    ("fugaku", 1, SINGLE): None,
    ("fugaku", 4, SINGLE): None,
    ("fugaku", 16, SINGLE): None,
    ("fugaku", 64, SINGLE): 0.96,
    ("frontier", 1, SINGLE): None,
    **{("frontier", nodes, SINGLE): 0.95 for nodes in (4, 16, 64)},
    **{("frontier", nodes, HALF_AND_HALF): 0.92 for nodes in (4, 16, 64)},
}


def transfer_rate(client: Client, side: int, seed: int, both_ways: bool) -> float:
    """The bytes a second that Dask delivers from one worker to another, or each way at once."""
    matrix = held(mp.standard_normal((2 * side, side), side, "float32", seed=seed))
    sources = client.futures_of(matrix)
    holders = [client.who_has([source])[source.key][0] for source in sources]
    moves = list(zip(sources, holders[::-1], strict=True))[: 1 + both_ways]
    start = time.perf_counter()
    wait([client.submit(id, source, workers=worker) for source, worker in moves])
    return matrix.nbytes / 2 / (time.perf_counter() - start)


def bytes_sent(client: Client) -> int:
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def timed_product(client: Client, n: int, tile: int) -> dict[str, float]:
    """A product of persisted operands, from the call until its last block is done."""
    a, b = normal_pair((n, n), tile, "float32")
    sent = bytes_sent(client)
    start = time.perf_counter()
    product = a @ b
    built = time.perf_counter()
    held(product)
    seconds = time.perf_counter() - start
    return {
        "n": n,
        "seconds": seconds,
        "seconds to build": built - start,
        "tasks": len(product.expr.hlg) - len(a.expr.hlg) - len(b.expr.hlg),
        "bytes": bytes_sent(client) - sent,
        "planned bytes": mp.plan(a, b).bytes_moved,
    }


def rehearse(workers: int, rates: Rates, n: int, tile: int, mix: str = SINGLE) -> dict[str, float]:
    """Time a product on a staged cluster: the client's CPU time plus the virtual time."""
    with staged_cluster(workers, rates) as client:
        a, b = normal_pair((n, n), tile, mix)
        options = {} if mix == SINGLE else {"precision": mix}
        _, before = client.run_on_scheduler(readings)
        start = time.process_time()
        product = mp.gemm(a, b, **options)
        result = product.persist()
        building = time.process_time() - start
        wait(result)
        seconds, after = client.run_on_scheduler(readings)
        held(result)  # It raises a task's error.
        scheduler, *crew = np.subtract(after, before)
        found = list(client.run(lambda dask_worker: dask_worker.figures()).values())
        most = {f"most {name}": max(own[name] for own in found) for name in found[0]}
        plan = mp.plan(a, b, **options)
        return {
            "n": n,
            "seconds": building + seconds,
            "seconds to build": building,
            **most,
            "CPU seconds of the scheduler": scheduler,
            "CPU seconds of the busiest worker": max(crew),
            "Tflop/s": 2 * n**3 / (building + seconds) / 1e12,
            "tasks": len(product.expr.hlg) - len(a.expr.hlg) - len(b.expr.hlg),
            "tasks for each worker, inputs included": len(product.expr.hlg) / workers,
            "bytes": bytes_sent(client),
            "planned bytes": plan.bytes_moved,
            "planned share of memory": plan.peak_memory / rates.memory,
        }


def on_nodes(node: Node, nodes: int, n: int | None = None, mix: str = SINGLE) -> dict[str, float]:
    """A rehearsal, with its efficiency against the paper's own rate for a node."""
    run = rehearse(nodes * node.workers, node.rates, n or node.side(nodes, mix), node.tile, mix)
    return run | {"efficiency": 1e12 * run["Tflop/s"] / (nodes * node.ideal(mix))}


def efficiency(repeat: int) -> Iterator[Figure]:
    """Rehearse each case once."""
    for (name, nodes, mix), target in _CASES.items():
        run = on_nodes(NODES[name], nodes, mix=mix)
        label = f"{name}, {nodes} nodes, {mix}, n={run['n']:,}"
        yield Figure("rehearsal", label, run["efficiency"], target, detail=run)
        yield Figure("rehearsal", f"{label}, memory", run["most share of memory"], at_most=0.6)
        if (name, nodes) == ("frontier", 64):
            busy = run["CPU seconds of the scheduler"] / run["seconds"]
            yield Figure("rehearsal", f"{label}, the scheduler's time", busy, at_most=0.15)
            tasks = run["tasks for each worker, inputs included"]
            yield Figure("rehearsal", f"{label}, tasks for each worker", tasks, at_most=24)


@click.command(help=__doc__)
@click.argument("machine", type=click.Choice(list(NODES)))
@click.argument("nodes", type=click.IntRange(1))
@click.option("--size", type=click.IntRange(1), help="n. By default it fills 40% of memory.")
@click.option("--mix", type=click.Choice(MIXES), default=SINGLE, show_default=True)
@click.option(
    "--network",
    type=click.FloatRange(0, min_open=True),
    help="GB/s of a worker, each way. By default 5 on Fugaku and 10 on Frontier.",
)
def main(machine: str, nodes: int, size: int | None, mix: str, network: float | None) -> None:
    node = NODES[machine]
    rate = 1e9 * network if network else node.rates.network
    run = on_nodes(replace(node, rates=replace(node.rates, network=rate)), nodes, size, mix)
    case = {"machine": machine, "nodes": nodes, "mix": mix, "GB/s": rate / 1e9}
    click.echo(json.dumps(case | run))


if __name__ == "__main__":
    main()
