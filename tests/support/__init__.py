"""What several test modules need."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
from distributed import Client, LocalCluster, SchedulerPlugin

from dask_gemm_mp.tile.factored import largest_rank

FORMATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
ALL_SIX = "20D:20S:15H:15B:15Q:15E"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def error(result, exact):
    """The relative error in the Frobenius norm, for values of any magnitude."""
    result, exact = np.asarray(result, np.longdouble), np.asarray(exact, np.longdouble)
    assert result.shape == exact.shape
    scale = np.abs(exact).max(initial=0)
    if not scale:
        return 0.0 if not result.any() else np.inf
    return float(np.sqrt((((result - exact) / scale) ** 2).sum() / ((exact / scale) ** 2).sum()))


@contextmanager
def stock_cluster(n_workers=2, *, default=True, **options):
    """A plain LocalCluster of worker processes on loopback, and its client."""
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", **options}
    with (
        LocalCluster(
            n_workers=n_workers, host="127.0.0.1", protocol="tcp://", **options
        ) as cluster,
        Client(cluster, set_as_default=default) as client,
    ):
        if n_workers:
            client.wait_for_workers(n_workers, 60)
        yield client


def bytes_sent(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


class _PeakMemory(SchedulerPlugin):
    name = "peak-memory"

    def start(self, scheduler):
        self.scheduler, self.peaks = scheduler, Counter()

    def transition(self, *args, **kwargs):
        for worker in self.scheduler.workers.values():
            self.peaks[worker.name] = max(self.peaks[worker.name], worker.nbytes)


@contextmanager
def watch_memory(client):
    """The most managed memory that each worker of a local cluster holds inside the block."""
    client.register_plugin(_PeakMemory())
    try:
        yield client.cluster.scheduler.plugins[_PeakMemory.name].peaks
    finally:
        client.unregister_scheduler_plugin(_PeakMemory.name)


def without_gram_matrices(copies, tile):
    """The sizes of a GPU's `copies`, less the small squares by which the host sorts directions."""
    sides = range(1, largest_rank(tile, tile) + 5)
    return [size for size in copies if size not in {8 * side**2 for side in sides}]
