"""One run: its totals, its tasks and rates for the charts, and what it was."""

from __future__ import annotations

from collections import defaultdict

from dask_gemm_mp.dashboard.timesheet import Timesheet
from dask_gemm_mp.display import html, legend
from dask_gemm_mp.runtime.reporter import Report

#: The seconds in one slot of the history of rates, and the slots that it keeps.
SLOT, SLOTS = 0.25, 480
MOST_TASKS = 1000

#: Tasks that only make, convert or fetch tiles have none of these activities.
_COMPUTING = {*legend.FORMAT_NAMES, "compression", "checks"}
#: What a task that computes is part of, by the first word of its name. Others go by that word.
_OPERATIONS = {
    "gemm": "product",
    "matmul": "product of stacks",
    "matvec": "product with vectors",
    "cholesky": "Cholesky factor",
    "probe": "probes",
    "norms": "norm",
    "survey": "survey of tiles",
}


class Run(Timesheet):
    """What the workers did in one stretch of time, in memory that does not grow."""

    def __init__(self) -> None:
        super().__init__()
        #: The runs that have any of our tasks are numbered from 1.
        self.number = 0
        #: What it computed, in the order of first appearance.
        self.operations: list[str] = []
        self.errors: list[float] = []
        #: For the latest tasks, by worker, name and number: start, stop, and seconds by activity.
        self.tasks: dict[tuple[str, str, float], tuple[float, float, dict[str, float]]] = {}
        #: Flops by slot of time and by format name.
        self.history: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        #: When each worker last reported flops in each format.
        self._counted: dict[tuple[str, str], float] = {}

    def add(self, report: Report) -> None:
        super().add(report)
        self.errors = sorted([*self.errors, *report["errors"]])[-1:]
        worker, span = report["name"], report["span"]
        for name, number, start, stop, seconds in report["tasks"]:
            self.tasks[worker, name, number] = start, stop, seconds
            if _COMPUTING.intersection(seconds):
                self._note_operation(name)
        while len(self.tasks) > MOST_TASKS:
            del self.tasks[next(iter(self.tasks))]
        for quantity, label, amount in report["totals"]:
            if quantity == "flops" and span:
                began = min([span[0], *(task[2] for task in report["tasks"])])
                since = max(began, self._counted.get((worker, label), self.start))
                self._counted[worker, label] = span[1]
                self._spread(label, amount, min(since, span[1] - 1e-3), span[1])

    def _note_operation(self, task_name: str) -> None:
        word = task_name.replace("_", " ").partition(" ")[0]
        operation = _OPERATIONS.get(word, word)
        if operation not in self.operations:
            self.operations.append(operation)

    def _spread(self, name: str, flops: float, start: float, stop: float) -> None:
        """Share flops out over the time they took, or rates would leap as BLAS calls end."""
        last = int(stop / SLOT)
        for slot in range(max(int(start / SLOT), last - SLOTS + 1), last + 1):
            overlap = min(stop, (slot + 1) * SLOT) - max(start, slot * SLOT)
            self.history[slot][name] += flops * overlap / (stop - start)
        while len(self.history) > SLOTS:
            del self.history[min(self.history)]

    def table(self) -> str:
        """The totals as HTML."""
        return html.profile(self.totals(), self.seconds, max(self.errors, default=None))
