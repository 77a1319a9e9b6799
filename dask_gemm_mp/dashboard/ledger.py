"""Sorting the reports of a cluster's workers into runs.

A *run* is one stretch of work, as the live page shows it. An *edge* is the start or the end of a
``with profile()`` block. The client tells the workers of each edge, and their reports name the
latest ones. A *period* is the time between two edges. A period inside a block is one run, and any
other period is cut into runs at its pauses.
"""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass, field

from dask_gemm_mp.dashboard.run import Run
from dask_gemm_mp.dashboard.timesheet import Timesheet
from dask_gemm_mp.runtime.reporter import Report, note_if_new

#: Work that begins after all workers were idle for this many seconds is a new run. Other Dask work
#: and transfers belong to a run for this long after our last task, as they gather its result.
PAUSE = 2
_MOST_RUNS = 20
#: Past periods are kept, because one worker's report from before an edge may arrive after another
#: worker's report from after it.
_MOST_PERIODS = 8


@dataclass
class _Period:
    """The time from one edge to the next, and the latest run in it."""

    edge: str = ""
    start: float = -math.inf
    #: All of a profile's block is one run, so that the page and the profile agree.
    in_block: bool = False
    run: Run = field(default_factory=Run)
    #: Other Dask work since the run's last task. It joins the run only if our tasks go on after it.
    pending: Timesheet = field(default_factory=Timesheet)
    #: The last moment at which one of our tasks ran.
    last_task: float = -math.inf
    #: The last moment at which a worker did anything.
    last_activity: float = -math.inf


class Ledger:
    """The latest runs, everything since the last `reset`, and the blocks of open reports."""

    def __init__(self) -> None:
        #: This grows with every change, so that a page knows when to redraw.
        self.changes = 0
        #: For each of Dask's performance reports that is open: when it began, and what ran since.
        self.blocks: deque[tuple[float, Run]] = deque(maxlen=4)
        #: The threads of each worker that is in the cluster, and when it joined.
        self.workers: dict[str, tuple[int, float]] = {}
        #: The number of the latest report from each worker.
        self._heard: dict[str, int] = {}
        self._periods = deque([_Period()], maxlen=_MOST_PERIODS)
        self.reset()

    def reset(self) -> None:
        self.everything = Run()
        #: The runs that have any of our tasks.
        self.runs: deque[Run] = deque(maxlen=_MOST_RUNS)
        #: The latest run that computed something. Until one has, this is the latest of `runs`.
        self.latest = Run()
        for period in self._periods:
            self._begin_run(period)
        self.changes += 1

    def threads_at(self, moment: float) -> dict[str, int]:
        """The threads of each present worker that had joined by `moment`."""
        return {name: threads for name, (threads, since) in self.workers.items() if since <= moment}

    def add(self, report: Report) -> None:
        if not note_if_new(report, self._heard):
            return
        self.changes += 1
        period = self._find_period(report)
        if report["totals"] or report["errors"]:
            self._add_to_period(period, report)
            self.everything.add(report)
            for _, run in self.blocks:
                run.add(report)

    def _find_period(self, report: Report) -> _Period:
        if not report["edges"]:
            return self._find_period_by_time(report)
        known = {period.edge: period for period in self._periods}
        latest_edge, _ = report["edges"][-1]
        if latest_edge in known:
            return known[latest_edge]
        # A ledger that began inside a block may hear of its end before any report from inside it.
        for edge, in_block in report["edges"]:
            if edge not in known:
                self._begin_period(edge, in_block)
        return self._periods[-1]

    def _find_period_by_time(self, report: Report) -> _Period:
        """The period of a report whose worker has been told of no edge.

        That is the period in which the worker joined, unless the report is clearly later. The
        worker's clock is trusted only to within `PAUSE`.
        """
        _, joined = self.workers.get(report["name"], (0, math.inf))
        moment = max(joined, report["covers"][0] - PAUSE)
        for period in reversed(self._periods):
            if period.start <= moment:
                return period
        return self._periods[0]

    def _begin_period(self, edge: str, in_block: bool) -> None:
        ended = self._periods[-1]
        if ended.in_block:
            # Workers that did nothing in the block count as idle in it.
            ended.run.threads |= self.threads_at(math.inf)
        self._periods.append(_Period(edge, start=time.time(), in_block=in_block))

    def _add_to_period(self, period: _Period, report: Report) -> None:
        # A worker that only sent bytes has no span.
        start, stop = report["span"] or report["covers"]
        if not period.in_block and start > period.last_activity + PAUSE:
            self._begin_run(period)
        period.last_activity = max(period.last_activity, stop)
        run = period.run
        if report["tasks"]:
            period.last_task = max(period.last_task, stop)
            run.include(period.pending)
            period.pending = Timesheet()
            run.add(report)
            self._publish(run, stop)
        elif period.in_block or start <= period.last_task + PAUSE:
            run.add(report)
        else:
            period.pending.add(report)

    @staticmethod
    def _begin_run(period: _Period) -> None:
        period.run = Run()
        period.pending = Timesheet()
        period.last_task = -math.inf

    def _publish(self, run: Run, moment: float) -> None:
        """Offer `run` on the page, now that one of our tasks has run in it until `moment`."""
        if not run.number:
            run.number = self.runs[-1].number + 1 if self.runs else 1
            run.threads |= self.threads_at(moment)
            self.everything.threads |= run.threads
            self.runs.append(run)
        # A run that only made or fetched tiles does not replace one that computed something.
        may_replace = bool(run.operations) or not self.latest.operations
        if run.number > self.latest.number and may_replace:
            self.latest = run
