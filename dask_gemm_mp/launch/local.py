"""Clusters on this machine, of CPU workers or of one dask-cuda worker per NVIDIA GPU.

They are started and stopped so that they leave nothing behind, even when interrupted.
"""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from multiprocessing import resource_tracker, spawn
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Nanny, Worker
from threadpoolctl import threadpool_limits

from dask_gemm_mp.launch import dask_internals
from dask_gemm_mp.launch.access import choose_protocol
from dask_gemm_mp.launch.cluster import HTTP_GUARD, LOOPBACK, ClusterOptions, add_preload, cause_of
from dask_gemm_mp.launch.gpus import INSTALL_HINT, Gpus, find_gpus
from dask_gemm_mp.launch.preload import ONE_ARENA, ONE_BLAS_THREAD, limit_task_threads
from dask_gemm_mp.transport import secret

DASHBOARD_PORT = 8787


def local_cluster(options: ClusterOptions) -> AbstractContextManager[Client]:
    """Return a context that runs a cluster on the device that `options` asks for."""
    options.check()
    secret.load()
    if options.device == "gpu" or (options.device == "auto" and cuda_is_usable()):
        return _cuda_cluster(options)
    return _cpu_cluster(options)


@contextmanager
def _cpu_cluster(options: ClusterOptions) -> Iterator[Client]:
    """Run a `LocalCluster` and yield its client."""
    n_workers, threads = split_cores(CPU_COUNT, options.n_workers, options.threads_per_worker)
    arguments = local_arguments(options) | {"n_workers": n_workers, "threads_per_worker": threads}
    default_class = Worker if options.extra.get("processes") is False else Nanny
    worker_class = options.extra.get("worker_class") or default_class
    own_processes = issubclass(worker_class, Nanny)
    if not own_processes:
        # Our preload would change the caller's own process for good.
        arguments["preload"] = add_preload("worker", options.extra, HTTP_GUARD)
    before_spawning = "distributed.nanny.pre-spawn-environ"
    with (
        dask.config.set({before_spawning: ONE_ARENA | dask.config.get(before_spawning)}),
        nullcontext() if own_processes else threadpool_limits(1),
        _run_cluster(partial(LocalCluster, **arguments)) as client,
    ):
        if not own_processes:
            client.run(limit_task_threads)
        yield client


def split_cores(cores: int, n_workers: int | None, threads: int | None) -> tuple[int, int]:
    """Fill in the number of workers and of threads in each, where they are not given.

    Threads of one worker share tiles, while every further worker needs its own copies. So the
    default has at most max(4, √cores) workers, and among those counts leaves fewest cores idle.
    """
    if n_workers is None and threads is not None:
        n_workers = max(1, cores // threads)
    if n_workers is None:
        most = min(cores, max(4, math.isqrt(cores)))
        # Of counts that leave equally many cores idle, the largest comes first and wins.
        n_workers = min(range(most, 0, -1), key=lambda count: cores % count)
    if threads is None:
        threads = max(1, cores // n_workers)
    return int(n_workers), int(threads)


def local_arguments(options: ClusterOptions) -> dict[str, Any]:
    """The arguments that `LocalCluster` and its CUDA subclass have in common."""
    scheduler_keywords = options.extra.get("scheduler_kwargs") or {}
    arguments = {
        **options.extra,
        "protocol": choose_protocol(options.extra.get("protocol"), options.extra),
        "interface": options.interface,
        "preload": options.worker_preloads(),
        "dashboard_address": options.http_address(DASHBOARD_PORT),
        "scheduler_kwargs": {
            "dashboard": options.dashboard_address is not None,
            **scheduler_keywords,
            "preload": add_preload("scheduler", scheduler_keywords, HTTP_GUARD),
        },
    }
    if "protocol" in scheduler_keywords:
        own_protocol = choose_protocol(scheduler_keywords["protocol"], options.extra)
        arguments["scheduler_kwargs"]["protocol"] = own_protocol
    if options.interface is None:
        arguments.setdefault("host", LOOPBACK)
    # Dask shares memory evenly by default. Its "auto" goes by threads and can exceed the machine.
    if options.memory_limit != "auto":
        arguments["memory_limit"] = options.memory_limit
    return arguments


def cuda_is_usable() -> bool:
    """Whether dask-cuda is installed and has a GPU to work with."""
    if find_spec("dask_cuda") is None:
        return False
    gpus = find_gpus()
    return gpus.count > 0 and not gpus.amd


@contextmanager
def _cuda_cluster(options: ClusterOptions) -> Iterator[Client]:
    """Run a `LocalCUDACluster` and yield its client."""
    gpus = find_gpus()
    _check_gpus(gpus, options.n_workers)
    from dask_cuda import LocalCUDACluster

    arguments = local_arguments(options) | {
        "n_workers": options.n_workers,
        "threads_per_worker": options.threads_per_worker or 1,
        "resources": options.gpu_resources(),
    }
    arguments.setdefault("device_memory_limit", gpus.spill_limit)
    # dask-cuda overwrites this entry and never puts it back.
    ucx = {"distributed-ucxx": deepcopy(dask.config.get("distributed-ucxx", {}))}
    with dask.config.set(ucx), _run_cluster(partial(LocalCUDACluster, **arguments)) as client:
        yield client


def _check_gpus(gpus: Gpus, n_workers: int | None) -> None:
    if gpus.amd:
        raise RuntimeError("dask-cuda cannot drive AMD GPUs; use mpi=True, with one rank per GPU")
    if find_spec("dask_cuda") is None:
        raise ImportError(f"device='gpu' needs dask-cuda: {INSTALL_HINT}")
    gpus.require()
    if n_workers is not None and n_workers > gpus.count:
        raise ValueError(
            f"n_workers={n_workers} is more than the {gpus.count} visible GPU(s); "
            "leave it out for one worker per GPU"
        )


@contextmanager
def _run_cluster(create: Callable[[], LocalCluster]) -> Iterator[Client]:
    """Create a cluster, yield its client once all workers are connected, and close both."""
    # A Nanny exports variables in our process whenever it restarts or adds a worker.
    with _restore_environment_after(dask_internals.nanny_variables()):
        cluster = _start(create)
        try:
            with Client(cluster) as client:
                client.wait_for_workers(len(cluster.workers))
                yield client
        except BaseException:
            with _silence_dask():
                dask_internals.abandon_tasks(cluster)
            raise
        finally:
            with _silence_dask():
                cluster.close()


def _start(create: Callable[[], LocalCluster]) -> LocalCluster:
    """Create a cluster. If that is interrupted or fails, no process is left behind."""
    # A script without `if __name__ == "__main__":` gets here again in each new worker, where Dask
    # 2026.7 would hang. This call raises there.
    spawn.get_preparation_data("worker")
    # An interrupted constructor would leave processes and no object to close. Ctrl-C goes only to
    # the main thread, so another thread runs the constructor.
    with _restore_environment_after(), warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        os.environ.update(ONE_BLAS_THREAD)  # A Nanny prefers our environment to its own defaults.
        # The scheduler falls back to a free port by itself. Looking first would be a race.
        warnings.filterwarnings("ignore", r"Port \d+ is already in use")
        starting = pool.submit(_create_with_sigint_blocked, create)
        try:
            return starting.result()
        except KeyboardInterrupt:
            if starting.exception() is None:
                starting.result().close()
            raise
        except RuntimeError as error:
            cause = cause_of(error)
            if cause.startswith("RuntimeError"):
                cause += '; in a script, start it under `if __name__ == "__main__":`'
            raise RuntimeError(f"the cluster failed to start: {cause}") from error


def _create_with_sigint_blocked(create: Callable[[], LocalCluster]) -> LocalCluster:
    # Ctrl-C reaches the whole process group, and each worker would print a traceback and be
    # restarted. The cluster's threads, and the processes they spawn, inherit this thread's mask.
    if sys.platform != "win32":
        resource_tracker.ensure_running()  # This comes first, as it can clear the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    return create()


@contextmanager
def _silence_dask() -> Iterator[None]:
    # The level is set on the logger, as a closing cluster resets the levels of its handlers.
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _restore_environment_after(names: Iterable[str] = ()) -> Iterator[None]:
    """Put these variables, by default all, back as they were before the block."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in names or {*before, *os.environ}:
            if name not in before:
                os.environ.pop(name, None)
            elif os.environ.get(name) != before[name]:
                os.environ[name] = before[name]
