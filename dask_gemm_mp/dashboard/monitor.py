"""The scheduler's side: it keeps the ledger, serves the page, and adds to performance reports."""

from __future__ import annotations

import logging
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin

from dask_gemm_mp.dashboard.colours import task_colours
from dask_gemm_mp.dashboard.ledger import Ledger
from dask_gemm_mp.dashboard.run import Run
from dask_gemm_mp.runtime import web
from dask_gemm_mp.runtime.reporter import TOPIC, report_now, start_reporting

logger = logging.getLogger(__name__)

#: The page's address, next to the dashboard's "status".
PAGE = "gemm"
_TITLE = "Dask: mixed-precision products"
_REFRESH_MS = 500
_SECTION = "<h2>Mixed-precision products</h2>{}"


class Monitor(SchedulerPlugin):
    """Adds up what our tasks report, and shows it on the live page if there is a dashboard."""

    name = "dask-gemm-mp-monitor"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        self.ledger = Ledger()
        #: The name of each worker, by its address.
        self._names: dict[str, str] = {}
        self._enrol(scheduler, list(scheduler.workers), since=-math.inf)
        #: The path of the page, if it is served.
        self.path: str | None = None
        self._stop_page: Callable[[], object] | None = None
        #: The functions that undo `customize`, or None before it is called.
        self._restorers: list[Callable[[], object]] | None = None
        try:
            self._serve_page(scheduler)
        except Exception:
            # The page needs the dashboard's internals, and no product should fail over it.
            logger.exception("The dashboard goes without the page of dask_gemm_mp")

    def _serve_page(self, scheduler: Scheduler) -> None:
        prefix = web.dashboard_prefix(scheduler)
        if prefix is None:
            return
        # The page imports Bokeh, which a scheduler without a dashboard may lack.
        from dask_gemm_mp.dashboard.page import Page

        make_page = partial(Page, self.ledger)
        self._stop_page = web.serve_page(scheduler, prefix, PAGE, _TITLE, make_page, _REFRESH_MS)
        self.path = f"{prefix}/{PAGE}"

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._enrol(scheduler, [worker], since=time.time())

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if worker in self._names:
            self.ledger.workers.pop(self._names.pop(worker), None)

    def _enrol(self, scheduler: Scheduler, addresses: list[str], since: float) -> None:
        for address in addresses:
            worker = scheduler.workers[address]
            self._names[address] = str(worker.name)
            self.ledger.workers[str(worker.name)] = worker.nthreads, since
        # A product begins with Dask's own tasks, which load its chunks, so workers report from now.
        # Nothing waits for that, as a worker that is joining is itself waiting for the scheduler.
        scheduler.loop.add_callback(web.run_on_workers, scheduler, start_reporting, addresses)

    def customize(self, scheduler: Scheduler) -> None:
        """Add our section to reports and colour our tasks, until this plugin is removed."""
        if self._restorers is not None:
            return
        self._restorers = []
        blocks = _ReportBlocks(self.ledger, scheduler)
        changes = {
            "report section": partial(
                web.extend_reports, scheduler, blocks.begin, blocks.make_section
            ),
            "task colours": partial(web.colour_tasks, task_colours()),
        }
        for name, change in changes.items():
            try:
                undo = change()
            except Exception:
                logger.exception("The scheduler goes without the %s of dask_gemm_mp", name)
            else:
                # Dask does not tell a plugin that it was removed; it only drops the reference.
                self._restorers.append(weakref.finalize(self, undo))

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC:
            self.ledger.add(msg)

    async def close(self) -> None:
        if self._restorers is not None:
            for restore in self._restorers:
                restore()
        if self._stop_page is not None:
            self._stop_page()


@dataclass
class _ReportBlocks:
    """The totals of the ``with`` block of each of Dask's performance reports."""

    ledger: Ledger
    scheduler: Scheduler

    async def _catch_up(self) -> None:
        """Add to the ledger what the workers have not yet reported."""
        for reports in await web.run_on_workers(self.scheduler, report_now):
            for report in reports:
                self.ledger.add(report)

    async def begin(self) -> None:
        await self._catch_up()
        run = Run()
        run.threads |= self.ledger.threads_at(math.inf)
        self.ledger.blocks.append((time.time(), run))

    async def make_section(self, start: float) -> str:
        """The HTML for the report that began at `start`. It is empty if none of our tasks ran."""
        await self._catch_up()
        blocks = self.ledger.blocks
        if blocks:
            # `start` is by the client's clock, so no block began at exactly that time.
            nearest = min(blocks, key=lambda block: abs(block[0] - start))
            blocks.remove(nearest)
            _, run = nearest
        else:
            run = self.ledger.everything
        return _SECTION.format(run.table()) if run.tasks else ""
