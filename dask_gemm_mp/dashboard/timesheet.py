"""Where the workers' time went. The live page and a `Profile` both add it up here."""

from __future__ import annotations

import math
from collections import defaultdict

from dask_gemm_mp.display import legend
from dask_gemm_mp.display.legend import Amounts
from dask_gemm_mp.runtime.reporter import Report


class Timesheet:
    """The totals of some reports, by worker. A restarted worker keeps its name and totals."""

    def __init__(self) -> None:
        #: The first and last moments at which a worker ran a task or waited for an input.
        self.start = math.inf
        self.stop = -math.inf
        self.by_worker: dict[str, Amounts] = defaultdict(lambda: defaultdict(float))
        #: The threads of each worker that was there, even if it did nothing.
        self.threads: dict[str, int] = {}

    @property
    def seconds(self) -> float:
        return max(self.stop - self.start, 0)

    def add(self, report: Report) -> None:
        # Without a cluster a report has no worker and no span, so nobody counts as idle.
        worker = report.get("name", "")
        if "threads" in report:
            self.threads[worker] = report["threads"]
        if span := report.get("span"):
            self._cover(*span)
        for quantity, label, amount in report["totals"]:
            self.by_worker[worker][quantity, label] += amount

    def include(self, other: Timesheet) -> None:
        """Add all of `other` to this timesheet."""
        self.threads |= other.threads
        self._cover(other.start, other.stop)
        for worker, amounts in other.by_worker.items():
            for name, amount in amounts.items():
                self.by_worker[worker][name] += amount

    def _cover(self, start: float, stop: float) -> None:
        self.start = min(self.start, start)
        self.stop = max(self.stop, stop)

    def times(self, worker: str) -> dict[str, float]:
        """A worker's seconds by activity, which add up to `seconds`."""
        thread_seconds = legend.activities(self.by_worker.get(worker, {}))
        threads: float = self.threads.get(worker, 1)
        # Tasks and their pool may together run more threads than the worker has. Their time is
        # then divided by the mean number that really ran, so that it still fits into `seconds`.
        mean_running = sum(thread_seconds.values()) / (self.seconds or 1)
        threads = max(threads, mean_running)
        times = {label: seconds / threads for label, seconds in thread_seconds.items()}
        times["idle"] = max(self.seconds - sum(times.values()), 0)
        return times

    def totals(self) -> Amounts:
        """The sums over all workers, with the time that their threads were idle."""
        totals: Amounts = defaultdict(float)
        for amounts in self.by_worker.values():
            for name, amount in amounts.items():
                totals[name] += amount
        for worker, count in self.threads.items():
            totals["worker", "idle"] += count * self.times(worker)["idle"]
        return totals
