"""`profile`, which records the flops, times and bytes of the products that run in a block."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dask_gemm_mp.dashboard.timesheet import Timesheet
from dask_gemm_mp.display import html, legend, text
from dask_gemm_mp.product.plan import Totals
from dask_gemm_mp.runtime import events
from dask_gemm_mp.runtime.reporter import Report

#: Reports arrive on other threads than the one that reads a profile.
_adding = threading.Lock()


class Profile:
    """What ran inside a ``with mp.profile()`` block. Times are summed over all threads.

    Attributes
    ----------
    wall_time : float
        The seconds that the block took.
    bytes_moved : int
        The bytes that the workers sent to each other and to the client, by their own counters.
    errors : list of float
        The relative error of each product and Cholesky factor with ``tol``, as probes measured it.
    """

    def __init__(self) -> None:
        self.wall_time = 0.0
        self.bytes_moved = 0
        self.errors: list[float] = []
        self._timesheet = Timesheet()
        self._open = False

    def _add(self, report: Report) -> None:
        with _adding:
            self._timesheet.add(report)
        for quantity, label, amount in report["totals"]:
            if (quantity, label) == ("worker", "sent"):
                self.bytes_moved += int(amount)
        self.errors += report["errors"]

    @property
    def _totals(self) -> legend.Amounts:
        if self._open:
            events.collect()
        with _adding:
            return self._timesheet.totals()

    @property
    def flops(self) -> Totals:
        """The flops of the tile products that ran, redone ones included, by format name."""
        totals = self._totals
        by_format = {name: totals["flops", name] for name in legend.FORMAT_NAMES}
        return Totals({name: int(flops) for name, flops in by_format.items() if flops})

    @property
    def kernel_time(self) -> float:
        """The seconds spent in tile products."""
        return legend.total(self._totals, "kernel")

    @property
    def conversion_time(self) -> float:
        """The seconds spent converting, compressing and packing tiles, and making the result's."""
        return legend.total(self._totals, "convert")

    @property
    def check_time(self) -> float:
        """The seconds spent on norms and probes."""
        return legend.total(self._totals, "check")

    @property
    def compile_time(self) -> float:
        """The seconds that Numba took to load or compile loops, which a process does once."""
        return legend.total(self._totals, "compile")

    @property
    def waiting_time(self) -> float:
        """The seconds that workers, or their running tasks, waited for a tile in transit."""
        return legend.waiting(self._totals)

    @property
    def error(self) -> float | None:
        """The largest of `errors`; None if no product had a ``tol``."""
        return max(self.errors, default=None)

    def __repr__(self) -> str:
        totals = self._totals
        rows = [("wall time", f"{self.wall_time:.3f} s")]
        for name, flops in self.flops.items():
            rate = text.gflops(flops, totals["kernel", name])
            rows.append((name, f"{text.flops(flops)} at {rate} Gflop/s a thread"))
        rows += [
            ("kernels", f"{self.kernel_time:.3f} s"),
            ("conversions", f"{self.conversion_time:.3f} s"),
            ("checks", f"{self.check_time:.3f} s"),
            ("waiting", f"{self.waiting_time:.3f} s"),
        ]
        times = legend.activities(totals)
        for activity in ("screening", "redoing", "compiling"):
            if activity in times:
                rows.append((activity, f"{times[activity]:.3f} s"))
        rows += text.profile_facts(totals, self.error)
        return text.pairs(rows)

    def _repr_html_(self) -> str:
        return html.profile(self._totals, self.wall_time, self.error, self._timesheet.seconds)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the products that run inside the block, with or without a cluster.

    On a cluster this sees the products of all clients. `persist` returns at once, so wait for its
    result inside the block.

    Examples
    --------
    >>> A = mp.standard_normal((100, 100), precision="float32")
    >>> with mp.profile() as p:
    ...     _ = (A @ A).compute()
    >>> p.flops
    {'float32': 2000000}
    """
    result = Profile()
    with events.listen(result._add):
        result._open = True
        start = time.perf_counter()
        try:
            yield result
        finally:
            result.wall_time = time.perf_counter() - start
            result._open = False
