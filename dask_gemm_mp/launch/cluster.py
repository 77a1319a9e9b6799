"""`cluster` and its arguments.

`local` and `mpi` do the starting. They use private parts of Dask, so they are imported only when a
cluster is started.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import dask
from dask.utils import parse_bytes
from distributed import Client

from dask_gemm_mp import dashboard
from dask_gemm_mp.runtime.latency import shorten_batches

LOOPBACK = "127.0.0.1"
#: With less, the Nanny restarts a worker for ever before it has imported its libraries.
LEAST_MEMORY = "256MiB"
HTTP_GUARD = "dask_gemm_mp.launch.http_guard"


@dataclass(frozen=True)
class ClusterOptions:
    """The arguments of `cluster`. `extra` holds the keywords that go to Dask."""

    n_workers: int | None
    threads_per_worker: int | None
    memory_limit: str | float | None
    device: str
    interface: str | None
    dashboard_address: str | None
    extra: Mapping[str, Any]

    def check(self) -> None:
        """Raise ValueError now for what Dask would report later, wrapped in other errors."""
        from dask_gemm_mp.launch import dask_internals

        _check_count("n_workers", self.n_workers)
        _check_count("threads_per_worker", self.threads_per_worker)
        check_memory_limit(self.memory_limit)
        if self.device not in ("cpu", "gpu", "auto"):
            raise ValueError(f"device must be 'cpu', 'gpu' or 'auto', not {self.device!r}")
        if self.interface is not None:
            dask_internals.check_interface(self.interface)
        self.http_address(default_port=0)  # This raises for a malformed address.
        if self.extra.get("asynchronous"):
            raise ValueError("asynchronous=True is not supported; use distributed.LocalCluster")

    def http_address(self, default_port: int) -> str:
        """Where the scheduler serves HTTP, which it does even without a dashboard.

        Dask reads a missing host as every interface, so one is always filled in.
        """
        if self.dashboard_address is None:
            return f"{LOOPBACK}:0"
        if self.dashboard_address == "auto":
            return f"{LOOPBACK}:{default_port}"
        host, _, port = str(self.dashboard_address).rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(
                "dashboard_address must be 'host:port', ':port', 'auto' or None, "
                f"not {self.dashboard_address!r}"
            )
        return f"{host or LOOPBACK}:{port}"

    def worker_preloads(self) -> list[str]:
        """The caller's preload modules, and then the one that applies our settings."""
        return add_preload("worker", self.extra, "dask_gemm_mp.launch.preload")

    def gpu_resources(self) -> dict[str, float]:
        """The caller's resources, and the one by which `gemm` knows a GPU worker."""
        return {**(self.extra.get("resources") or {}), "GPU": 1}


def _check_count(name: str, count: object) -> None:
    if count is None:
        return
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"{name} must be a positive integer or None, not {count!r}")


def add_preload(role: str, keywords: Mapping[str, Any], module: str) -> list[str]:
    """List what a "worker" or "scheduler" with these keywords preloads, and then `module`."""
    given = keywords.get("preload") or dask.config.get(f"distributed.{role}.preload")
    if isinstance(given, str):
        return [given, module]
    return [*given, module]


def cause_of(error: BaseException) -> str:
    """Say why a server did not start. Dask's own message is only "Worker failed to start"."""
    while error.__cause__ is not None and isinstance(error, RuntimeError):
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def check_memory_limit(value: str | float | None) -> None:
    """Raise ValueError unless a worker can run within this limit."""
    from dask_gemm_mp.launch import dask_internals

    try:
        limit = dask_internals.memory_limit_in_bytes(value)
    except (TypeError, ValueError, OverflowError):
        limit = -1
    if 0 < limit < parse_bytes(LEAST_MEMORY):
        raise ValueError(f"memory_limit must be at least {LEAST_MEMORY}, not {value!r}")
    if limit < 0:
        raise ValueError(
            f"memory_limit must be a size such as '4GiB', a fraction, 'auto' or None, not {value!r}"
        )


@contextmanager
def cluster(
    n_workers: int | None = None,
    *,
    threads_per_worker: int | None = None,
    memory_limit: str | float | None = "auto",
    device: str = "cpu",
    mpi: bool = False,
    interface: str | None = None,
    dashboard_address: str | None = "auto",
    profile: bool = False,
    **kwargs: Any,
) -> Iterator[Client]:
    """Start a cluster, wait for its workers, and yield its client.

    Inside the ``with`` block the client is Dask's default. Each worker thread gets one BLAS
    thread, whatever the environment says, and workers keep freed memory for the next tile until
    they idle or near their limit. Nothing that is set for the cluster stays in ``os.environ`` or
    ``dask.config`` afterwards.

    The cluster serves only peers that hold the secret in ``~/.local/state/dask-gemm-mp/secret``,
    which is made on first use. The user's other processes find it there, and connect with
    ``Client(client.scheduler.address)``.

    Parameters
    ----------
    n_workers
        By default there is one for each core on up to four cores. A larger machine gets fewer
        workers than cores, each with several threads. On GPUs there is one for each GPU.
        With ``mpi=True`` it is the number of ranks less two.
    threads_per_worker
        By default the worker's share of the cores, or one on a GPU.
    memory_limit
        Host memory per worker: bytes, text such as ``"4GiB"``, a fraction of the machine's, or
        None for no limit. ``"auto"`` shares the machine's memory evenly.
    device
        ``"cpu"``, ``"gpu"``, or ``"auto"`` for GPUs if they are usable. Without ``mpi``, GPU
        workers come from dask-cuda.
    mpi
        Make the cluster out of the ranks of an MPI job: rank 0 is the scheduler, rank 1 runs the
        block and what follows it, and the others are workers. On every rank but 1, entering the
        block ends in ``SystemExit``. The job's exit status is non-zero if anything failed.
        Tiles go from worker to worker over MPI, unless ``protocol="tcp"`` is given.
    interface
        The network interface to listen on, such as ``"ib0"``. By default loopback, unless an MPI
        job spans several nodes.
    dashboard_address
        ``"host:port"``, where a missing host means 127.0.0.1, or None for no dashboard.
        ``"auto"`` takes port 8787 if it is free and any port otherwise, or under MPI.
    profile
        Run Dask's sampling profiler, which slows short tasks down.
    **kwargs
        Passed to ``distributed.LocalCluster`` or ``dask_cuda.LocalCUDACluster``, or with
        ``mpi=True`` to each ``distributed.Worker``.

    Yields
    ------
    distributed.Client

    Notes
    -----
    Local workers are new Python processes that import the main script, so a script must start
    the cluster under ``if __name__ == "__main__":``.

    Examples
    --------
    >>> with mp.cluster(2, threads_per_worker=1, dashboard_address=None) as client:
    ...     list(client.nthreads().values())
    [1, 1]
    """
    from dask_gemm_mp.launch.local import local_cluster
    from dask_gemm_mp.launch.mpi import mpi_cluster

    options = ClusterOptions(
        n_workers=n_workers,
        threads_per_worker=threads_per_worker,
        memory_limit=memory_limit,
        device=device,
        interface=interface,
        dashboard_address=dashboard_address,
        extra=kwargs,
    )
    start = mpi_cluster if mpi else local_cluster
    with dask.config.set(_dask_settings(profile)), start(options) as client:
        dashboard.install(client)
        if not mpi:  # With the many workers of an MPI job, batches spare the scheduler.
            shorten_batches(client)
        yield client


def _dask_settings(profile: bool) -> dict[str, Any]:
    """The entries of `dask.config` that hold while a cluster runs."""
    from dask_gemm_mp.launch.access import make_scratch_folder

    routes = "distributed.scheduler.http.routes"
    return {
        "distributed.worker.profile.enabled": bool(profile),
        # A client that is shut down leaves its own value here. Setting it has it put back.
        "scheduler": dask.config.get("scheduler", None),
        # This is a copy, because a scheduler that finds no Bokeh appends to this list.
        routes: list(dask.config.get(routes)),
        "temporary-directory": dask.config.get("temporary-directory") or make_scratch_folder(),
    }
