"""One run: its totals, its tasks and rates for the charts, and what it was."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from dask_gemm_mp.dashboard.timesheet import Timesheet
from dask_gemm_mp.display import html, legend
from dask_gemm_mp.runtime.reporter import Report

#: The history of rates divides time into slots of this many seconds.
SLOT = 0.25
#: The history keeps this many slots.
SLOTS = 480
MOST_TASKS = 1000

#: Tasks that only make, convert or fetch tiles have none of these activities.
_COMPUTING = {*legend.FORMAT_NAMES, "screening", "redoing", "compression", "checks"}
#: The operation that a task belongs to, by the first word of the task's name. A word that is not
#: listed here names the operation itself.
_OPERATIONS = {
    "gemm": "product",
    "matmul": "product of stacks",
    "matvec": "product with vectors",
    "cholesky": "Cholesky factor",
    "probe": "probes",
    "norms": "norm",
    "survey": "survey of tiles",
}


class TaskTimes(NamedTuple):
    """When a task ran, and its seconds by activity."""

    start: float
    stop: float
    seconds: dict[str, float]


class Run(Timesheet):
    """What the workers did in one stretch of time, in memory that does not grow."""

    def __init__(self) -> None:
        super().__init__()
        #: The runs that have any of our tasks are numbered from 1.
        self.number = 0
        #: What the run computed, in the order of first appearance.
        self.operations: list[str] = []
        #: The largest measured error, if any was measured.
        self.error: float | None = None
        #: The latest tasks, by worker, name, and a number that tells apart tasks of one name.
        self.tasks: dict[tuple[str, str, float], TaskTimes] = {}
        #: Flops by slot of time and by format name.
        self.history: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        #: When each worker last reported flops in each format.
        self._flops_reported_at: dict[tuple[str, str], float] = {}

    def add(self, report: Report) -> None:
        super().add(report)
        for error in report["errors"]:
            if self.error is None or error > self.error:
                self.error = error
        self._add_tasks(report)
        if report["span"]:
            self._add_flops(report)

    def _add_tasks(self, report: Report) -> None:
        for name, number, start, stop, seconds in report["tasks"]:
            self.tasks[report["name"], name, number] = TaskTimes(start, stop, seconds)
            if _COMPUTING.intersection(seconds):
                self._note_operation(name)
        while len(self.tasks) > MOST_TASKS:
            oldest = next(iter(self.tasks))
            del self.tasks[oldest]

    def _add_flops(self, report: Report) -> None:
        """Add a report's flops to the history of rates."""
        worker = report["name"]
        span_start, stop = report["span"]
        # A task that was already running at the previous report began before this one's span.
        task_starts = [start for _, _, start, _, _ in report["tasks"]]
        began = min([span_start, *task_starts])
        for quantity, name, flops in report["totals"]:
            if quantity != "flops":
                continue
            previous = self._flops_reported_at.get((worker, name), self.start)
            self._flops_reported_at[worker, name] = stop
            start = max(began, previous)
            # The flops get at least a millisecond, so that their rate is finite.
            self._spread(name, flops, min(start, stop - 1e-3), stop)

    def _note_operation(self, task_name: str) -> None:
        word = task_name.replace("_", " ").partition(" ")[0]
        operation = _OPERATIONS.get(word, word)
        if operation not in self.operations:
            self.operations.append(operation)

    def _spread(self, name: str, flops: float, start: float, stop: float) -> None:
        """Spread flops over the time they took, so that rates do not leap as BLAS calls end."""
        last = int(stop / SLOT)
        first = max(int(start / SLOT), last - SLOTS + 1)
        for slot in range(first, last + 1):
            overlap = min(stop, (slot + 1) * SLOT) - max(start, slot * SLOT)
            self.history[slot][name] += flops * overlap / (stop - start)
        while len(self.history) > SLOTS:
            del self.history[min(self.history)]

    def table(self) -> str:
        """The totals as HTML."""
        return html.profile(self.totals(), self.seconds, self.error)
