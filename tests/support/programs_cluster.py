"""A cluster whose workers are killed while a random program runs."""

import gc
import os
import random
import signal
from contextlib import contextmanager
from unittest import mock

import numpy as np
from distributed import SchedulerPlugin, Status

from dask_gemm_mp.runtime import plugin, workers
from support import stock_cluster
from support.midway import forking, until


class _Killer(SchedulerPlugin):
    """Counts the tasks that end, and kills workers when the count is a key of `losses`."""

    name = "killer"

    def start(self, scheduler):
        self.scheduler, self.ended, self.losses, self.killed = scheduler, 0, {}, set()

    def transition(self, key, start, finish, *args, **kwargs):
        if (start, finish) == ("processing", "memory"):
            self.ended += 1
            names = self.losses.pop(self.ended, ())
            for worker in self._ready() if names else ():
                if worker.name in names:
                    self.killed.add(worker.server_id)
                    os.kill(worker.pid, signal.SIGKILL)

    def _ready(self):
        """The living workers. A nanny would not replace one that dies before it has started."""
        started = {n.pid for n in self.nannies if n.process and n.process.status == Status.running}
        running = list(self.scheduler.running)
        return [w for w in running if w.pid in started and w.server_id not in self.killed]

    def all_run(self):
        return len(self._ready()) == len(self.nannies)


class LosingCluster:
    """Runs each program twice: in peace, and then with losses at moments that its seed picks."""

    @classmethod
    @contextmanager
    def started(cls, count):
        # These workers die at once, so their tasks need not wait long for further deaths.
        with (
            forking(),
            mock.patch.object(plugin, "CALM_SECONDS", 0.2),
            stock_cluster(count, silence_logs=60, memory_limit=0) as client,
        ):
            client.register_plugin(_Killer())
            killer = client.cluster.scheduler.plugins[_Killer.name]
            killer.nannies = list(client.cluster.workers.values())
            gc.freeze()  # Collections between the runs then look only at new objects.
            yield cls(killer)

    def __init__(self, killer):
        self._killer, self._compared = killer, 0

    def __str__(self):
        return f"{len(self._killer.killed)} workers killed, {self._compared} later steps compared"

    def _is_empty(self):
        """Dask may go on knowing a released task of its own `rechunk`, which holds nothing."""
        return all(task.state == "released" for task in list(self._killer.scheduler.tasks.values()))

    def _reset(self):
        self._killer.losses = {}
        until(lambda: self._is_empty() or gc.collect() < 0)
        until(self._killer.all_run)
        self._killer.ended = 0

    def failure(self, program, check):
        killer, peaceful, rng = self._killer, {}, random.Random(f"losses {program.seed}")
        count = len(killer.nannies)
        settings = program.settings | {"scheduler": "dask.distributed"}
        self._reset()
        if report := check(program, settings, peaceful.__setitem__):
            return f"{report}# That was on {count} workers, of which none was lost.\n"
        moments = [rng.randint(1, max(killer.ended, 1)) for _ in range(rng.choice([1, 1, 2]))]
        losses = {at: rng.sample(range(count), rng.randint(1, min(count, 3))) for at in moments}
        waits, seen, running = rng.random() < 0.5, set(), workers._running

        def counted(client):
            seen.add(len(found := running(client)))
            return found

        def after_step(name, computed):
            # A plan for fewer workers may add in another order.
            if seen <= {count} and name in peaceful:
                np.testing.assert_array_equal(computed, peaceful[name], "the bits changed")
                self._compared += killer.losses != losses
            if waits:
                until(killer.all_run)

        self._reset()
        killer.losses = dict(losses)
        with mock.patch.object(workers, "_running", counted):
            report = check(program, settings, after_step)
        return report and f"{report}# The workers killed, by the count of ended tasks: {losses}\n"
