"""A worker's reports of where its time goes. They rest on the internals of Dask's worker."""

from __future__ import annotations

import asyncio
import heapq
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask.utils import key_split
from distributed import Status, Worker

from dask_gemm_mp.backend.meter import Reading
from dask_gemm_mp.display.legend import Amounts, activities
from dask_gemm_mp.runtime import gauges

TOPIC = "dask-gemm-mp"
#: A report lists only this many of its tasks, the longest. Its totals cover all.
MOST_TASKS = 20
#: A worker that is closing waits no longer than this for the scheduler to take its last report.
_SECONDS_FOR_LAST_REPORT = 1

#: `Reporter.send` shows its fields. Without a cluster, it has only "totals" and "errors".
Report = dict[str, Any]


@dataclass
class _Task:
    key: Any
    reading: Reading
    reported: Amounts = field(default_factory=dict)

    def row(self, clock: float, stop: float) -> list[Any]:
        """Its name, a number that tells it from its namesakes, its ends, and its activities."""
        index, start = self.key[1:] if isinstance(self.key, tuple) else (), self.reading.start
        seconds = activities({**self.reported, ("worker", "busy"): stop - start})
        name = " ".join([key_split(self.key), *map(str, index)])
        return [name, start, clock + start, clock + stop, seconds]


class Reporter:
    """Sends one report for all of a worker's tasks, finished or not, as often as its heartbeat.

    It joins the worker's plugins by itself, so workers that run none of our tasks need not have
    this package. Only `of` and `watch` may be called outside the worker's event loop.
    """

    def __init__(self, worker: Worker) -> None:
        #: Whether to report at the end of each task too.
        self.each_task = False
        #: The two latest edges of profiles' blocks, each with whether a block is open behind it.
        self.edges: deque[tuple[str, bool]] = deque(maxlen=2)
        #: The latest reports, which may still be on their way.
        self.recent: deque[Report] = deque(maxlen=6)
        self._worker, self._bytes_sent = worker, gauges.bytes_sent(worker)
        self._tasks: deque[_Task] = deque()
        self._totals: Amounts = defaultdict(float)
        #: Whether the worker is "busy", "waiting" or neither, and since when.
        self._state, self._since = "", 0.0
        #: The first and last moments of those states since the previous report.
        self._span: list[float] = []
        self._last_sent = time.perf_counter()

    @classmethod
    def of(cls, worker: Worker) -> Reporter:
        if TOPIC not in vars(worker) and vars(worker).setdefault(TOPIC, new := cls(worker)) is new:
            worker.loop.add_callback(new._beat)
        return vars(worker)[TOPIC]  # type: ignore[no-any-return]

    def watch(self, key: Any, reading: Reading) -> None:
        self._tasks.append(_Task(key, reading))

    def _beat(self) -> None:
        if (worker := self._worker).status not in (Status.closing, Status.closed, Status.failed):
            worker.plugins[TOPIC] = self  # type: ignore[assignment]
            period = worker.periodic_callbacks["heartbeat"].callback_time / 1000
            worker.loop.call_later(period, self._beat)
            self.send()

    def transition(self, *_: object, **__: object) -> None:
        """Dask calls this whenever a task on the worker changes its state."""
        now, state = time.perf_counter(), self._worker.state
        if self._state:
            self._totals["worker", self._state] += (now - self._since) * state.nthreads
            self._span = [self._span[0] if self._span else self._since, now]
        # A worker gets a task only once its inputs exist, so one that waits has them in transit.
        self._state = "busy" if state.executing_count else "waiting" if state.waiting else ""
        self._since = now

    async def teardown(self, worker: Worker) -> None:
        """Dask calls this as the worker closes. The scheduler may have shut its stream by then."""
        if not self.send():
            return
        with suppress(OSError, asyncio.TimeoutError):
            delivery = worker.scheduler.log_event(topic=TOPIC, msg=self.recent[-1])
            await asyncio.wait_for(delivery, _SECONDS_FOR_LAST_REPORT)

    def send(self, even_if_empty: bool = False) -> bool:
        """Report what has happened since the previous report, and return whether anything has."""
        self.transition()
        worker, now, tasks, errors = self._worker, self._since, [], []
        clock = time.time() + worker.scheduler_delay - now
        for task in [self._tasks.popleft() for _ in range(len(self._tasks))]:
            stop, totals = task.reading.stop, task.reading.so_far()
            for name, amount in totals.items():
                self._totals[name] += amount - task.reported.get(name, 0)
            task.reported = totals
            tasks.append(task.row(clock, stop or now))
            if not stop:
                self._tasks.append(task)
            elif task.reading.error is not None:
                errors.append(task.reading.error)
        self._totals["worker", "sent"] = gauges.bytes_sent(worker) - self._bytes_sent
        self._bytes_sent = gauges.bytes_sent(worker)
        rows = [[*name, float(n)] for name, n in self._totals.items() if n]
        report = {
            "sender": worker.id,
            "number": time.perf_counter_ns(),
            "totals": rows,
            "errors": errors,
            "name": str(worker.name),
            "threads": worker.state.nthreads,
            "edges": list(self.edges),
            "covers": [clock + self._last_sent, clock + now],
            "span": [clock + moment for moment in self._span],
            "tasks": heapq.nlargest(MOST_TASKS, tasks, lambda task: task[3] - task[2]),
        }
        self._totals, self._span = defaultdict(float), []
        self._last_sent = now
        if rows or errors or even_if_empty:
            self.recent.append(report)
            worker.log_event(TOPIC, report)
        return bool(rows or errors)


def start_reporting(dask_worker: Worker) -> None:
    """Have a worker report from now on, and not only from the first of our tasks."""
    Reporter.of(dask_worker)


def report_now(
    dask_worker: Worker, edge: str = "", in_block: bool = False, each_task: bool | None = None
) -> list[Report]:
    """Have a worker report at once, and return the reports that may not have arrived yet."""
    reporter = Reporter.of(dask_worker)
    reporter.send()
    if edge:
        reporter.edges.append((edge, in_block))
        # This tells the live page of the edge, and a profile of the workers that did nothing.
        reporter.send(even_if_empty=True)
    reporter.each_task = reporter.each_task if each_task is None else each_task
    # Reports of single tasks may outrun `recent`, and they arrive before the tasks' results anyway.
    return [] if reporter.each_task and not edge else list(reporter.recent)


def is_new(report: Report, heard: dict[str, int]) -> bool:
    """Note a report in `heard`, unless it has come before, as an event or from `report_now`."""
    if new := report["number"] > heard.get(report["sender"], -1):
        heard[report["sender"]] = report["number"]
    return bool(new)
