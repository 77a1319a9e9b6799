"""Carrying what tasks measure to Dask's own metrics, to open profiles and to the user.

A listener, such as an open `mp.profile()`, gets each report once. On a cluster, the workers'
reporters send reports as Dask events. Without one, each task hands over its own as it ends.
"""

from __future__ import annotations

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from distributed import Client
from distributed.metrics import context_meter

from dask_gemm_mp.backend import meter
from dask_gemm_mp.runtime.reporter import TOPIC, Report, Reporter, note_if_new, report_now
from dask_gemm_mp.runtime.workers import live_client

#: The units, in Dask's metrics, of the quantities that are not times.
_UNITS = {"flops": "flops", "bytes": "bytes", "ranks": "count"}

_listeners: list[Callable[[Report], None]] = []
#: The clients that have subscribed to their cluster's reports.
_followed: weakref.WeakSet[Client] = weakref.WeakSet()
#: The number of the latest report from each worker.
_heard: dict[str, int] = {}
_delivery_lock = threading.Lock()


class AccuracyWarning(UserWarning):
    """A product cannot, or may not, meet its ``tol``."""


@contextmanager
def measure_task(key: object) -> Iterator[None]:
    """Measure the task `key`, which runs in the block."""
    reading = meter.Reading()
    reporter = None
    with suppress(ValueError):  # This task is not on a worker.
        reporter = Reporter.of(distributed.get_worker())
        reporter.watch(key, reading)
    previous = meter.current.set(reading)
    try:
        yield
    finally:
        meter.current.reset(previous)
        reading.stop = time.perf_counter()
    _publish(reading, reporter)


def _publish(reading: meter.Reading, reporter: Reporter | None) -> None:
    """Pass on the measurements and the warning of a task that has ended."""
    errors = [] if reading.error is None else [reading.error]
    if reporter is None:
        totals = [[*name, amount] for name, amount in reading.totals.items()]
        _deliver({"totals": totals, "errors": errors})
    elif errors or reporter.each_task:
        distributed.get_worker().loop.add_callback(reporter.send)
    for (quantity, label), amount in reading.totals.items():
        context_meter.digest_metric(f"{quantity}-{label}", amount, _UNITS.get(quantity, "seconds"))
    if reading.warning:
        distributed.warn(reading.warning, AccuracyWarning)


def _deliver(report: Report, *, to_listeners: bool = True) -> None:
    """Give the listeners a report, unless it has come before. It counts as heard either way."""
    with _delivery_lock:
        if "sender" in report and not note_if_new(report, _heard):
            return
        if to_listeners:
            for listener in list(_listeners):
                listener(report)


def _fetch_reports(client: Client, *, to_listeners: bool = True, **options: Any) -> None:
    if client.status != "running":
        return
    answers = client.run(report_now, on_error="ignore", **options)
    for reports in answers.values():
        for report in reports:
            _deliver(report, to_listeners=to_listeners)


def collect(**options: Any) -> None:
    """Bring the listeners up to date with the workers. `options` go to `report_now`."""
    for client in list(_followed):
        _fetch_reports(client, **options)


def follow(client: Client, *, always: bool = False) -> None:
    """Subscribe to the reports of `client`'s cluster, if there is a listener or with `always`."""
    if client in _followed or not (_listeners or always):
        return
    _followed.add(client)
    # An event is a pair of a time and a message.
    client.subscribe_topic(TOPIC, lambda event: _deliver(event[1]))
    # A cluster that appears inside a profile's block may close before the block can `collect`.
    # Its workers therefore report after each task. What they did before now is discarded.
    _fetch_reports(
        client, to_listeners=False, edge=uuid.uuid4().hex, in_block=True, each_task=bool(_listeners)
    )


@contextmanager
def listen(listener: Callable[[Report], None]) -> Iterator[None]:
    """Call `listener` with the reports of what runs in the block, here or on the cluster."""
    collect(edge=uuid.uuid4().hex, in_block=True)
    if client := live_client():
        follow(client, always=True)
    _listeners.append(listener)
    try:
        yield
    finally:
        try:
            if len(_listeners) > 1:  # An outer block is still open.
                collect(edge=uuid.uuid4().hex, in_block=True)
            else:
                collect(edge=uuid.uuid4().hex, in_block=False, each_task=False)
        finally:
            _listeners.remove(listener)
            _unfollow_if_nobody_listens()


def _unfollow_if_nobody_listens() -> None:
    while _followed and not _listeners:
        client = _followed.pop()
        if client.status == "running":
            client.unsubscribe_topic(TOPIC)
