"""The private parts of Dask that starting and stopping a cluster needs.

Import this only when a cluster is started, so that a rename in Dask cannot break the package.
"""

from __future__ import annotations

import asyncio
import logging
from contextlib import AbstractContextManager
from typing import Any

import dask
from distributed import LocalCluster, Nanny, Status
from distributed.utils import get_ip_interface, silence_logging_cmgr
from distributed.worker_memory import parse_memory_limit

logger = logging.getLogger(__name__)


def check_interface(name: str) -> None:
    """Raise ValueError unless Dask can listen on this network interface."""
    get_ip_interface(name)


def memory_limit_in_bytes(limit: str | float | None) -> int:
    """Read `limit` as a worker with one thread would. The result 0 means no limit."""
    return parse_memory_limit(limit, nthreads=1, logger=logger) or 0


def logging_at(level: int) -> AbstractContextManager[Any]:
    """A context in which Dask prints only the log records of at least `level`."""
    return silence_logging_cmgr(level)


def nanny_variables() -> set[str]:
    """The environment variables that a Nanny sets in its own process when it starts a worker."""
    configured = dask.config.get("distributed.nanny.pre-spawn-environ")
    return {*configured, "PYTHONHASHSEED", "__DASK_PARENT_PID"}


def abandon_tasks(cluster: LocalCluster) -> None:
    """Stop the workers without Dask's wait of several seconds for their running tasks."""

    async def close_nannies() -> None:
        nannies = [worker for worker in cluster.workers.values() if isinstance(worker, Nanny)]
        closings = [nanny.close(timeout=1) for nanny in nannies]
        await asyncio.gather(*closings, return_exceptions=True)

    if cluster.status == Status.running:
        cluster.sync(close_nannies)
