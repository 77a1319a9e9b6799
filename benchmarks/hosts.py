"""Run a real product on four hosts with slow links, then rehearse it at the rates measured there.

The hosts are network namespaces, which this script makes and removes. It needs Linux, root,
iproute2 and MPICH. Nothing connects them to the machine's own network.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np
import psutil

import dask_gemm_mp as mp
from benchmarks.harness import normal_pair
from benchmarks.rehearsal import rehearse, timed_product, transfer_rate
from benchmarks.stand_ins import Rates

#: The head has the scheduler and the client. Each other host has a worker.
HEAD, *HOSTS = (f"10.77.0.{number}" for number in range(1, 6))
INTERFACE, MEMORY, TILE = "eth0", 2 * 2**30, 512


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def namespaces(megabits: int) -> Iterator[str]:
    """Make the hosts. The namespace of each is named by the yielded prefix and its address."""
    prefix = f"gemm-{os.getpid()}-"
    switch, limit = prefix + "switch", f"root tbf rate {megabits}mbit burst 128kb latency 100ms"
    with ExitStack() as stack:

        def add(name: str) -> None:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")

        add(switch)
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        for number, address in enumerate((HEAD, *HOSTS)):
            name, port = prefix + address, f"port{number}"
            add(name)
            _run(f"ip -n {switch} link add {port} type veth peer name {INTERFACE} netns {name}")
            _run(f"ip -n {switch} link set {port} master bridge0 up")
            if address != HEAD:
                _run(f"tc -n {switch} qdisc add dev {port} {limit}")
                _run(f"tc -n {name} qdisc add dev {INTERFACE} {limit}")
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        yield prefix


def _own_rates() -> tuple[float, float]:
    """This worker's flops and copied bytes a second, while the others measure theirs."""
    x, large = np.ones((2048, 2048), np.float32), np.ones((2, 2**24), np.float32)
    start = time.perf_counter()
    for _ in range(4):
        x @ x
    middle = time.perf_counter()
    for _ in range(8):
        large[0] = large[1]
    return 8 * len(x) ** 3 / (middle - start), 8 * large.nbytes / (time.perf_counter() - middle)


def _link_bytes() -> int:
    return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent


def _job(size: int, report: Path) -> None:
    """What every rank runs."""
    options = {"threads_per_worker": 1, "memory_limit": MEMORY, "dashboard_address": None}
    with mp.cluster(mpi=True, interface=INTERFACE, **options) as client:
        network = max(transfer_rate(client, 2048, seed, both_ways=False) for seed in (2, 3))
        swaps = [transfer_rate(client, 2048, seed, both_ways=True) for seed in range(4, 8)]
        flops, copies = np.mean(list(client.run(_own_rates).values()), axis=0)
        before = sum(client.run(_link_bytes).values())
        real = timed_product(client, size, TILE)
        real["bytes on the links"] = sum(client.run(_link_bytes).values()) - before
        a, b = normal_pair((2 * TILE, 2 * TILE), TILE, "float32")
        exact = a.compute().astype(float) @ b.compute()
        error = float(np.linalg.norm((a @ b).compute() - exact) / np.linalg.norm(exact))
        found = {"rates": asdict(Rates(1, MEMORY, flops, copies, network)), "real": real}
        found |= {"workers": list(client.nthreads()), "error of a small product": error}
        found["rates of two workers that swap"] = swaps
        report.write_text(json.dumps(found))


def _launch(prefix: str, size: int, folder: Path) -> dict:
    # mpiexec calls this as it would rsh, with a host and a command.
    shell, report = folder / "enter", folder / "report.json"
    shell.write_text(f'#!/bin/sh\nhost=$1; shift\nexec ip netns exec {prefix}"$host" sh -c "$*"\n')
    shell.chmod(0o700)
    command = [
        *f"ip netns exec {prefix}{HEAD} mpiexec -launcher rsh -iface {INTERFACE}".split(),
        *("-launcher-exec", str(shell), "-hosts", ",".join([f"{HEAD}:2", *HOSTS])),
        *("-n", str(2 + len(HOSTS)), sys.executable, "-m", "benchmarks.hosts"),
        *("--size", str(size), "--report", str(report)),
    ]
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": INTERFACE,
        "UCX_TLS": "self,tcp",
        "UCX_NET_DEVICES": INTERFACE,
        "MPIEXEC_TIMEOUT": "600",
    }
    subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
    return json.loads(report.read_text())


@click.command(help=__doc__)
@click.option("--size", default=6144, show_default=True, type=click.IntRange(2 * TILE), help="n.")
@click.option("--megabits", default=50, show_default=True, type=click.IntRange(1), help="A link's.")
@click.option("--report", type=Path, hidden=True)
def main(size: int, megabits: int, report: Path | None) -> None:
    if report:
        _job(size, report)
        return
    with namespaces(megabits) as prefix, tempfile.TemporaryDirectory() as folder:
        found = _launch(prefix, size, Path(folder))
    found["rehearsed"] = rehearse(len(HOSTS), Rates(**found["rates"]), size, TILE)
    click.echo(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
