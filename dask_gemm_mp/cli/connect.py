"""Joining or starting the cluster that a command runs on, and saving its performance report."""

from __future__ import annotations

import logging
import shlex
import socket
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import click
from distributed import Client
from distributed.exceptions import WorkerStartTimeoutError

from dask_gemm_mp import dashboard
from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.cli.masking import mask_credentials
from dask_gemm_mp.cli.ranks import refuse_several_ranks
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.display import text
from dask_gemm_mp.launch import cluster
from dask_gemm_mp.runtime import web

_SECONDS_FOR_FIRST_WORKER = 60

T = TypeVar("T")


class ClusterFlags(NamedTuple):
    """A running scheduler's address, or else the arguments for a cluster of our own."""

    scheduler: str | None = None
    workers: int | None = None
    memory_limit: str | None = None
    device: str = "auto"
    mpi: bool = False
    interface: str | None = None
    protocol: str | None = None

    @contextmanager
    def prepare_and_connect(self, prepare: Callable[[], T]) -> Iterator[tuple[Client, T]]:
        """Yield a client and the result of `prepare`, which checks the command's input.

        `prepare` runs first, so that bad input starts no cluster. Under MPI it runs second, so
        that only the client's rank does that work and reports an error.
        """
        if self.mpi:
            with self.connect() as client:
                yield client, prepare()
            return
        if self.scheduler is None:
            refuse_several_ranks()
        prepared = prepare()
        with self.connect() as client:
            yield client, prepared

    @contextmanager
    def connect(self) -> Iterator[Client]:
        """Yield a client that has workers. Under MPI, only the client's rank enters the block."""
        if self.scheduler is not None:
            with _join(self.scheduler) as client:
                yield client
            return
        protocol: dict[str, Any] = {"protocol": self.protocol} if self.protocol else {}
        # Errors and warnings reach the client, so workers need not print them as well.
        with cluster(
            self.workers,
            memory_limit=self.memory_limit or "auto",
            device=self.device,
            mpi=self.mpi,
            interface=self.interface,
            silence_logs=logging.CRITICAL,
            **protocol,
        ) as client:
            client.run(warnings.simplefilter, "ignore")
            yield client


@contextmanager
def _join(address: str) -> Iterator[Client]:
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client, client.as_current():
        try:
            client.wait_for_workers(1, _SECONDS_FOR_FIRST_WORKER)
        except WorkerStartTimeoutError:
            raise TimeoutError(
                f"the scheduler at {address} has had no worker for {_SECONDS_FOR_FIRST_WORKER} s; "
                f"start one with 'dask worker {address}'"
            ) from None
        yield client


def describe(client: Client) -> list[tuple[str, str]]:
    """The cluster's size and the addresses at which it can be watched."""
    threads = client.nthreads()
    rows = [("workers", f"{len(threads)}, with {sum(threads.values())} threads in all")]
    rows += _note_shared_cores(client, threads)
    if page := dashboard.add_page(client):
        rows.append(("dashboard", client.dashboard_link))
        rows.append(("live page", page))
    else:
        rows.append(("dashboard", "none; it needs dask-gemm-mp[dashboard] on the scheduler"))
    return rows


def _note_shared_cores(client: Client, threads: dict[str, int]) -> list[tuple[str, str]]:
    """A note on the most crowded host, if its workers have more threads than they have cores."""
    threads_on: Counter[str] = Counter()
    cores_on: defaultdict[str, set[int]] = defaultdict(set)
    for address, (host, worker_cores) in client.run(_find_cores, on_error="ignore").items():
        threads_on[host] += threads.get(address, 0)
        cores_on[host].update(worker_cores)
    crowded = [host for host in threads_on if threads_on[host] > len(cores_on[host])]
    if not crowded:
        return []
    host = max(crowded, key=lambda host: threads_on[host] / len(cores_on[host]))
    busy = threads_on[host]
    available = len(cores_on[host])
    line = (
        f"{busy} threads of workers share {text.format_count(available, 'core')} on {host}, "
        f"so together they can reach about {available / busy:.0%} efficiency; start fewer workers"
    )
    return [("note", line)]


def _find_cores() -> tuple[str, tuple[int, ...]]:
    return socket.gethostname(), cores()


def check_report(file: ResultFile | None) -> None:
    """Raise now what `record_report` would raise after the run."""
    if file is None:
        return
    if find_spec("bokeh") is None:
        raise ImportError(
            "a report needs Bokeh, which the extra `dashboard` brings: "
            "pip install 'dask-gemm-mp[dashboard]'"
        )
    file.check()


@contextmanager
def record_report(file: ResultFile | None) -> Iterator[list[str]]:
    """Save Dask's performance report of the block to `file`, if there is one.

    A block that fails leaves no report. If the block adds text to the yielded list, the report
    shows that text in place of the totals of the block's products.
    """
    if file is None:
        yield []
        return
    dashboard.install(Client.current())
    words = [mask_credentials(click.format_filename(word)) for word in sys.argv[1:]]
    command = shlex.join(["dask-gemm-mp", *words])
    with file.write() as draft, web.offline_report(draft, command) as results:
        yield results
