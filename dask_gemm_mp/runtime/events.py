"""Carrying what tasks measure to Dask's own metrics, to open profiles and to the user."""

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
from dask_gemm_mp.runtime.reporter import TOPIC, Report, Reporter, is_new, report_now
from dask_gemm_mp.runtime.workers import live_client

#: The units, in Dask's metrics, of the quantities that are not times.
_UNITS = {"flops": "flops", "bytes": "bytes", "ranks": "count"}

_listeners: list[Callable[[Report], None]] = []
_followed: weakref.WeakSet[Client] = weakref.WeakSet()
_heard: dict[str, int] = {}
_hearing = threading.Lock()


class AccuracyWarning(UserWarning):
    """A product cannot, or may not, meet its ``tol``."""


@contextmanager
def metered(key: object) -> Iterator[None]:
    """Measure the task `key`, which runs in the block."""
    reading, reporter = meter.Reading(), None
    with suppress(ValueError):  # This task is not on a worker.
        reporter = Reporter.of(distributed.get_worker())
        reporter.watch(key, reading)
    previous = meter.current.set(reading)
    try:
        yield
    finally:
        meter.current.reset(previous)
        reading.stop = time.perf_counter()
    errors = [] if reading.error is None else [reading.error]
    if reporter is None:
        _hear({"totals": [[*name, n] for name, n in reading.totals.items()], "errors": errors})
    elif errors or reporter.each_task:
        distributed.get_worker().loop.add_callback(reporter.send)
    for (quantity, label), amount in reading.totals.items():
        context_meter.digest_metric(f"{quantity}-{label}", amount, _UNITS.get(quantity, "seconds"))
    if reading.warning:
        distributed.warn(reading.warning, AccuracyWarning)


def _hear(report: Report, *, tell: bool = True) -> None:
    with _hearing:
        if ("sender" not in report or is_new(report, _heard)) and tell:
            for listener in list(_listeners):
                listener(report)


def _ask(client: Client, *, tell: bool = True, **options: Any) -> None:
    if client.status == "running":
        for reports in client.run(report_now, on_error="ignore", **options).values():
            for report in reports:
                _hear(report, tell=tell)


def collect(**options: Any) -> None:
    """Bring the listeners up to date with the workers. `options` go to `report_now`."""
    for client in list(_followed):
        _ask(client, **options)


def follow(client: Client, *, always: bool = False) -> None:
    """Have the reports of `client`'s cluster reach the listeners, if there are any or `always`."""
    if client not in _followed and (_listeners or always):
        _followed.add(client)
        client.subscribe_topic(TOPIC, lambda event: _hear(event[1]))
        # A cluster that appears inside a profile's block may close before the block can `collect`.
        _ask(client, tell=False, edge=uuid.uuid4().hex, in_block=True, each_task=bool(_listeners))


@contextmanager
def listening(listener: Callable[[Report], None]) -> Iterator[None]:
    """Call `listener` with the reports of what runs in the block, here or on the cluster."""
    collect(edge=uuid.uuid4().hex, in_block=True)
    if client := live_client():
        follow(client, always=True)
    _listeners.append(listener)
    try:
        yield
    finally:
        try:
            nested = len(_listeners) > 1
            collect(edge=uuid.uuid4().hex, in_block=nested, each_task=None if nested else False)
        finally:
            _listeners.remove(listener)
            while _followed and not _listeners:
                if (client := _followed.pop()).status == "running":
                    client.unsubscribe_topic(TOPIC)
