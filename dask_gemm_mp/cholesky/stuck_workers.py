"""Waiting for tasks, with an error instead of a hang if a worker has run out of memory.

Dask pauses a full worker, and never resumes it if it cannot spill what it holds.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from distributed import Future, wait

from dask_gemm_mp.display.text import size

#: A paused worker that neither runs nor spills anything for this many seconds is stuck.
_PATIENCE = 30


def wait_unless_stuck(futures: list[Future[Any]]) -> None:
    """Wait for `futures`, but raise `MemoryError` if a worker is stuck."""
    spilled_before: dict[str, int] = {}
    while True:
        with suppress(TimeoutError):
            wait(futures, _PATIENCE)
            return
        spilled_now = {}
        for name, info in futures[0].client.scheduler_info(n_workers=-1)["workers"].items():
            metrics = info["metrics"]
            if info["status"] != "paused" or metrics["task_counts"].get("executing"):
                continue
            spilled_now[name] = metrics["spilled_bytes"]["disk"]
            if spilled_now[name] == spilled_before.get(name):
                used = size(metrics["memory"])
                limit = size(info["memory_limit"])
                raise MemoryError(
                    f"worker {name} stays paused at {used} of its {limit}, with nothing left "
                    "to spill; use smaller tiles, or give the workers more memory"
                )
        spilled_before = spilled_now
