"""Shortening the time for which Dask holds messages back to send them in batches.

A round trip meets several such waits, of up to 10 ms each. In a loop of products with a vector
they take as long as the arithmetic. Dask has no setting for them.
"""

from __future__ import annotations

from distributed import Client, Scheduler

BATCH_SECONDS = 0.001


def shorten_batches(client: Client) -> None:
    """Shorten the waits of `client`, and of its scheduler towards its present peers."""
    assert client.scheduler_comm is not None
    client.scheduler_comm.interval = BATCH_SECONDS
    client.run_on_scheduler(_shorten_on_scheduler)


def _shorten_on_scheduler(dask_scheduler: Scheduler) -> None:
    for stream in (*dask_scheduler.client_comms.values(), *dask_scheduler.stream_comms.values()):
        stream.interval = BATCH_SECONDS
