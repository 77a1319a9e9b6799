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

#: `Reporter.send` lists a report's fields. Without a cluster, there are only "totals" and "errors".
Report = dict[str, Any]


@dataclass
class _Task:
    key: Any
    reading: Reading
    #: The part of the reading's totals that earlier reports have covered.
    reported: Amounts = field(default_factory=dict)

    def row(self, clock_offset: float, stop: float) -> list[Any]:
        """Describe the task as [name, id, start, stop, seconds by activity].

        The id is the start by the worker's clock, which tells apart tasks of the same name.
        """
        index = self.key[1:] if isinstance(self.key, tuple) else ()
        name = " ".join([key_split(self.key), *map(str, index)])
        start = self.reading.start
        seconds = activities({**self.reported, ("worker", "busy"): stop - start})
        return [name, start, clock_offset + start, clock_offset + stop, seconds]


def _duration(row: list[Any]) -> Any:
    _, _, start, stop, _ = row
    return stop - start


class Reporter:
    """Sends one report for all of a worker's tasks, finished or not, as often as its heartbeat.

    It joins the worker's plugins by itself, so workers that run none of our tasks need not have
    this package. Only `of` and `watch` may be called outside the worker's event loop.
    """

    def __init__(self, worker: Worker) -> None:
        #: Whether to report at the end of each task too.
        self.each_task = False
        #: An edge is the start or end of a profile's `with` block. These are the two latest, each
        #: as its id and whether a block is open after it.
        self.edges: deque[tuple[str, bool]] = deque(maxlen=2)
        #: The latest reports, which may still be on their way.
        self.recent: deque[Report] = deque(maxlen=6)
        self._worker = worker
        self._bytes_sent = gauges.bytes_sent(worker)
        self._tasks: deque[_Task] = deque()
        self._totals: Amounts = defaultdict(float)
        #: Whether the worker is "busy", "waiting" or neither, and since when.
        self._state = ""
        self._since = 0.0
        #: The first and last moments of those states since the previous report.
        self._span: list[float] = []
        self._last_sent = time.perf_counter()

    @classmethod
    def of(cls, worker: Worker) -> Reporter:
        """Return the worker's reporter, and start one if it has none."""
        if TOPIC not in vars(worker):
            new = cls(worker)
            # Of several threads that get here at once, setdefault lets only one win.
            if vars(worker).setdefault(TOPIC, new) is new:
                worker.loop.add_callback(new._send_periodically)
        return vars(worker)[TOPIC]  # type: ignore[no-any-return]

    def watch(self, key: Any, reading: Reading) -> None:
        self._tasks.append(_Task(key, reading))

    def _send_periodically(self) -> None:
        worker = self._worker
        if worker.status not in (Status.closing, Status.closed, Status.failed):
            worker.plugins[TOPIC] = self  # type: ignore[assignment]
            period = worker.periodic_callbacks["heartbeat"].callback_time / 1000
            worker.loop.call_later(period, self._send_periodically)
            self.send()

    def transition(self, *_: object, **__: object) -> None:
        """Dask calls this whenever a task on the worker changes its state."""
        now = time.perf_counter()
        state = self._worker.state
        if self._state:
            self._totals["worker", self._state] += (now - self._since) * state.nthreads
            first = self._span[0] if self._span else self._since
            self._span = [first, now]
        if state.executing_count:
            self._state = "busy"
        elif state.waiting:
            # A worker gets a task only once its inputs exist, so these are in transit.
            self._state = "waiting"
        else:
            self._state = ""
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
        worker = self._worker
        now = self._since
        # Adding this to a value of perf_counter gives the time by the scheduler's clock.
        clock_offset = time.time() + worker.scheduler_delay - now
        task_rows, errors = self._read_tasks(clock_offset, now)
        bytes_sent = gauges.bytes_sent(worker)
        self._totals["worker", "sent"] = bytes_sent - self._bytes_sent
        self._bytes_sent = bytes_sent
        totals = [[*name, float(amount)] for name, amount in self._totals.items() if amount]
        report = {
            "sender": worker.id,
            "number": time.perf_counter_ns(),
            "totals": totals,
            "errors": errors,
            "name": str(worker.name),
            "threads": worker.state.nthreads,
            "edges": list(self.edges),
            "covers": [clock_offset + self._last_sent, clock_offset + now],
            "span": [clock_offset + moment for moment in self._span],
            "tasks": heapq.nlargest(MOST_TASKS, task_rows, key=_duration),
        }
        self._totals = defaultdict(float)
        self._span = []
        self._last_sent = now
        has_news = bool(totals or errors)
        if has_news or even_if_empty:
            self.recent.append(report)
            worker.log_event(TOPIC, report)
        return has_news

    def _read_tasks(self, clock_offset: float, now: float) -> tuple[list[list[Any]], list[Any]]:
        """Add the tasks' new amounts to the totals, and stop watching those that have ended.

        It returns a row for each task, and the errors that the ended ones measured.
        """
        rows = []
        errors = []
        # Other threads may append meanwhile, so this takes only the tasks that are there now.
        for _ in range(len(self._tasks)):
            task = self._tasks.popleft()
            # The end is read first, so that the totals of a task that has ended are complete.
            stop = task.reading.stop
            totals = task.reading.so_far()
            for name, amount in totals.items():
                self._totals[name] += amount - task.reported.get(name, 0)
            task.reported = totals
            rows.append(task.row(clock_offset, stop or now))
            if not stop:
                self._tasks.append(task)
            elif task.reading.error is not None:
                errors.append(task.reading.error)
        return rows, errors


def start_reporting(dask_worker: Worker) -> None:
    """Have a worker report from now on, and not only from the first of our tasks."""
    Reporter.of(dask_worker)


def report_now(
    dask_worker: Worker, edge: str = "", in_block: bool = False, each_task: bool | None = None
) -> list[Report]:
    """Have a worker report at once, and return the reports that may not have arrived yet.

    `edge` and `in_block` go to `Reporter.edges`. With None, `each_task` stays as it is.
    """
    reporter = Reporter.of(dask_worker)
    reporter.send()
    if edge:
        reporter.edges.append((edge, in_block))
        # This tells the live page of the edge, and a profile of the workers that did nothing.
        reporter.send(even_if_empty=True)
    if each_task is not None:
        reporter.each_task = each_task
    if reporter.each_task and not edge:
        # Reports of single tasks may outrun `recent`. They arrive before the tasks' results anyway.
        return []
    return list(reporter.recent)


def note_if_new(report: Report, heard: dict[str, int]) -> bool:
    """Return whether a report is new, and note it in `heard`, the latest number of each sender.

    A report can come twice: once as an event, and once from `report_now`.
    """
    if report["number"] <= heard.get(report["sender"], -1):
        return False
    heard[report["sender"]] = report["number"]
    return True
