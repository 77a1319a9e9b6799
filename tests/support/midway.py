"""Stopping a job halfway, so that a test can change its workers without a race."""

import math
import os
import signal
import threading
import time
from contextlib import contextmanager

import dask
from distributed import WorkerPlugin
from distributed.utils import get_mp_context

from dask_gemm_mp.product.update import BlockSum

ROUNDS = ()


class _Stall(WorkerPlugin):
    """Occupies a worker's one thread once it has finished `count` tasks whose names so begin."""

    name = "stall"

    def __init__(self, prefixes, count, addresses):
        self.prefixes, self.left, self.addresses = prefixes, count, addresses

    def setup(self, worker):
        self.worker, self.over = worker, threading.Event()
        if worker.address not in self.addresses:  # One that joins might miss the teardown.
            self.left = math.inf

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and key[0].startswith(self.prefixes):
            self.left -= 1
            if self.left == 0:
                self.worker.executor.submit(self.over.wait, 120)

    def teardown(self, worker):
        self.over.set()


class _StallInUpdate(_Stall):
    """Stops the worker's update in the middle, once it has added `count` rounds to its sums."""

    def setup(self, worker):
        super().setup(worker)
        self.add = BlockSum.add

        def add(*arguments):
            self.add(*arguments)
            self.left -= 1
            if self.left == 0:
                self.over.wait(120)

        BlockSum.add = add

    def teardown(self, worker):
        BlockSum.add = self.add
        super().teardown(worker)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def stalling(client, prefixes, count):
    """Inside the block, each worker stops after `count` such tasks. Yields who has stopped.

    With `ROUNDS` for the prefixes, worker processes stop after so many rounds of a product.
    """

    def stalled():
        left = client.run(lambda dask_worker: dask_worker.plugins["stall"].left)
        return [address for address, tasks in left.items() if tasks <= 0]

    kind = _StallInUpdate if prefixes == ROUNDS else _Stall
    client.register_plugin(kind(prefixes, count, set(client.nthreads())))
    try:
        yield stalled
    finally:
        client.unregister_worker_plugin(_Stall.name)


@contextmanager
def forking():
    """Clusters that are started in the block replace their dead workers quickly, and always."""
    settings = {
        # A forked successor is ready in a fraction of the seconds that its imports would take.
        "distributed.worker.multiprocessing-method": "forkserver",
        # A LocalCluster closes a nanny whose worker happens to be absent again after this time.
        "distributed.deploy.lost-worker-timeout": "1000h",
    }
    with dask.config.set(settings):
        get_mp_context().set_forkserver_preload(["support.programs", "dask_gemm_mp", "zarr"])
        yield


def kill(client, *addresses):
    for pid in client.run(os.getpid, workers=list(addresses)).values():
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(address in client.cluster.scheduler.workers for address in addresses))
