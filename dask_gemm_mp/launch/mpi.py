"""Clusters made of the ranks of an MPI job, on dask-mpi."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NoReturn

import dask
import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_timedelta
from distributed import Client
from distributed.system import MEMORY_LIMIT

from dask_gemm_mp.launch import dask_internals, mpi_transport
from dask_gemm_mp.launch.access import choose_protocol
from dask_gemm_mp.launch.cluster import HTTP_GUARD, LOOPBACK, ClusterOptions, add_preload
from dask_gemm_mp.launch.gpus import Gpus, gather_gpus, take_gpu
from dask_gemm_mp.launch.ranks import FIRST_WORKER_RANK, SCHEDULER_RANK, Job, Node
from dask_gemm_mp.transport import secret

# These are generous, because hundreds of ranks import Python packages from one file system.
START_TIMEOUT = "300s"
NO_WORKERS_TIMEOUT = "600s"

_cluster_was_started = threading.Event()


@contextmanager
def mpi_cluster(options: ClusterOptions) -> Iterator[Client]:
    """Yield a client on the client's rank. The other ranks serve it and then exit."""
    timeout = parse_timedelta(options.extra.get("death_timeout") or START_TIMEOUT)
    job = _join_job()
    log_level = options.extra.get("silence_logs", logging.WARNING) or logging.NOTSET
    no_workers = "distributed.scheduler.no-workers-timeout"
    settings = {
        # dask-mpi overwrites this entry and never puts it back.
        "scheduler-address": dask.config.get("scheduler-address", None),
        # No worker can be added to a job, so tasks that have none would wait for ever.
        no_workers: dask.config.get(no_workers, None) or NO_WORKERS_TIMEOUT,
        # dask-mpi passes no such keyword to its scheduler.
        "distributed.scheduler.preload": add_preload("scheduler", {}, HTTP_GUARD),
    }
    with dask.config.set(settings), dask_internals.logging_at(log_level):
        arguments = _prepare_together(job, options, timeout)
        if job.rank != job.client_rank:
            _serve(job, arguments)
        with _connect(job, arguments, timeout) as client, job.record_status():
            yield client


def _join_job() -> Job:
    for module in ("mpi4py", "dask_mpi"):
        if find_spec(module) is None:
            raise ImportError(f"mpi=True needs {module}: install dask-gemm-mp[mpi]")
    if _cluster_was_started.is_set():
        raise RuntimeError("an MPI job can start only one cluster; do all its work in one block")
    _cluster_was_started.set()
    return Job()


def _prepare_together(job: Job, options: ClusterOptions, timeout: float) -> dict[str, Any]:
    """Build this rank's arguments for dask-mpi, and share the secret. All ranks must call this.

    If any rank has an error, only the client raises it, and the others exit.
    """
    arguments: dict[str, Any] = {}
    error = None
    with job.abort_on_error("join the job"), job.deadline(timeout, "the other ranks"):
        node = job.node()
        scheduler_protocol, worker_protocol = mpi_transport.choose_protocols(job, options.extra)
        gpus = gather_gpus(job, node, options.device)
        try:
            arguments = _prepare(job, node, options, gpus, scheduler_protocol, worker_protocol)
        except Exception as own_error:
            error = own_error
        error = job.first_error(error)
        if not error:
            own_secret = secret.get() if job.rank == job.client_rank else None
            secret.hold(job.comm.bcast(own_secret, root=job.client_rank))
    if job.rank == job.client_rank:
        job.release_others_at_exit()
        if error:
            raise error
    elif error:
        job.exit_with_client()
    return arguments


def _prepare(
    job: Job,
    node: Node,
    options: ClusterOptions,
    gpus: dict[int, Gpus],
    scheduler_protocol: str | None,
    worker_protocol: str | None,
) -> dict[str, Any]:
    """The part of the preparation that may raise. It waits for no other rank."""
    options.check()
    _check_ranks(job.size, options.n_workers)
    if job.rank == job.client_rank:
        secret.load()
    interface = options.interface
    on_one_node = len(node.cores) == job.size
    if interface is None and on_one_node:
        interface = _find_loopback_interface()
    # Each worker has an HTTP server too, which would listen wherever the worker does.
    worker_options = {
        **_prepare_worker(job, node, options, gpus),
        "protocol": choose_protocol(worker_protocol, options.extra),
        "dashboard_address": f"{LOOPBACK}:0",
    }
    return {
        "interface": interface,
        "protocol": choose_protocol(scheduler_protocol, options.extra),
        "dashboard": options.dashboard_address is not None,
        "dashboard_address": options.http_address(default_port=0),
        "worker_options": worker_options,
    }


def _check_ranks(size: int, n_workers: int | None) -> None:
    if size <= FIRST_WORKER_RANK:
        raise RuntimeError(
            f"an MPI cluster needs at least 3 ranks (scheduler, client, worker) and has {size}; "
            "start the program with, for example, `mpiexec -n 4`"
        )
    if n_workers not in (None, size - FIRST_WORKER_RANK):
        raise ValueError(
            f"n_workers={n_workers}, but {size} ranks make {size - FIRST_WORKER_RANK} worker(s); "
            "leave n_workers out"
        )


def _find_loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == LOOPBACK for entry in addresses):
            return str(name)
    return None


def _prepare_worker(
    job: Job, node: Node, options: ClusterOptions, gpus: dict[int, Gpus]
) -> dict[str, Any]:
    """Bind a worker rank to its GPU, if it is to have one, and return its Worker's arguments."""
    if job.rank not in node.workers:
        return {}
    arguments = {**options.extra, "preload": options.worker_preloads()}
    memory_share = node.memory(MEMORY_LIMIT)
    gpu_memory = take_gpu(job, node, options.device, gpus)
    if gpu_memory is None:
        default_threads = node.threads(job.rank, CPU_COUNT)
    else:
        default_threads = 1
        arguments["resources"] = options.gpu_resources()
    if gpu_memory:
        # Dask counts tiles on the GPU against the limit, and so spills them before the GPU is full.
        memory_share = min(memory_share, gpu_memory)
    arguments["nthreads"] = options.threads_per_worker or default_threads
    arguments["memory_limit"] = (
        memory_share if options.memory_limit == "auto" else options.memory_limit
    )
    return arguments


def _initialize(job: Job, arguments: dict[str, Any]) -> None:
    from dask_mpi import initialize

    # Left to exit by itself, dask-mpi gives status 0 on every server, and stops the scheduler
    # only when the client's process ends. Its `execute` hangs if the client raises.
    initialize(**arguments, comm=job.comm, exit=False)


def _serve(job: Job, arguments: dict[str, Any]) -> NoReturn:
    role = "scheduler" if job.rank == SCHEDULER_RANK else "worker"
    with job.abort_on_error(f"run its {role}"):
        # Launchers send Ctrl-C to all ranks. The client needs the cluster until it has tidied up.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        _initialize(job, arguments)
    job.exit_with_client()


@contextmanager
def _connect(job: Job, arguments: dict[str, Any], timeout: float) -> Iterator[Client]:
    n_workers = job.size - FIRST_WORKER_RANK
    awaited = f"the scheduler and {n_workers} worker(s); check interface= or raise death_timeout="
    with ExitStack() as stack:
        with job.abort_on_error("connect"), job.deadline(timeout, awaited):
            _initialize(job, arguments)
            address = dask.config.get("scheduler-address")
            client = stack.enter_context(Client(address))
            stack.callback(_shut_down, client, address)
            # The job could not end without this. A late worker would seek the scheduler for ever.
            client.wait_for_workers(n_workers)
        yield client


def _shut_down(client: Client, address: str) -> None:
    if client.status == "running":
        client.shutdown()
        return
    # The block has closed its client, and perhaps the scheduler with it.
    with suppress(OSError), Client(address, timeout=5, set_as_default=False) as fresh:
        fresh.shutdown()
