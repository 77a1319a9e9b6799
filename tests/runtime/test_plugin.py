"""Placement on a real scheduler: order, stealing, and what happens when Dask's internals change."""

import subprocess
import sys
import time
import warnings
from collections import defaultdict

import dask
import distributed
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.runtime import plugin
from dask_gemm_mp.runtime.task import URGENT
from support import error, normal, stock_cluster
from support.midway import until

VALUES = normal(64, 64)
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class Spy(distributed.SchedulerPlugin):
    """Records our tasks as they are sent to workers. It runs after the placement plugin."""

    def start(self, scheduler):
        self.scheduler, self.sent, self.stealable = scheduler, [], set()

    def transition(self, key, start, finish, *args, **kwargs):
        task = self.scheduler.tasks.get(key)
        if finish == "processing" and (pin := getattr(task.run_spec, "pin", None)):
            self.sent.append((pin, task.priority, task.processing_on.name))
        offered = self.scheduler.extensions["stealing"].key_stealable
        self.stealable |= {t.key for t in offered if t.worker_restrictions}


@pytest.fixture
def cluster():
    """A cluster in this process, so that a test can change the Dask that it runs."""
    with stock_cluster(processes=False) as client:
        yield client


def spy_on(client):
    plugin.prepare_cluster()
    client.register_plugin(Spy(), name="spy")
    return client.cluster.scheduler.plugins["spy"]


def multiply(factor=1):
    a = mp.asarray(VALUES * factor, chunks=8)
    assert error(mp.gemm(a, a).compute(), factor**2 * VALUES @ VALUES) < 1e-14


def assert_ordered_by_round(spy):
    rounds = defaultdict(list)
    for pin, priority, _ in spy.sent:
        if pin.product and pin.round is not None:
            rounds[pin.round].append(priority)
    assert len(rounds.keys() - {URGENT}) > 1
    in_order = [p for number in sorted(rounds) for p in sorted(rounds[number])]
    assert in_order == sorted(in_order)


def test_earlier_rounds_have_higher_priority(cluster):
    spy = spy_on(cluster)
    multiply()
    assert_ordered_by_round(spy)


def test_our_tasks_go_to_their_owners_and_are_never_offered_for_stealing(cluster):
    spy = spy_on(cluster)
    multiply()
    placed = {(pin.worker, name) for pin, _, name in spy.sent if pin.worker is not None}
    assert placed == {(0, 0), (1, 1)}
    assert not spy.stealable


def test_without_the_plugins_help_they_would_be_offered(cluster, monkeypatch):
    monkeypatch.setattr(plugin.Placement, "_forbid_stealing", lambda *_: None)
    spy = spy_on(cluster)
    multiply()
    multiply(2)  # Dask offers only tasks whose kind it has timed.
    assert spy.stealable


def test_a_successor_gets_the_tasks_of_its_name_but_a_users_restriction_stays(cluster):
    async def join():
        return await distributed.Worker(scheduler.address, name=1, **LOOPBACK)

    scheduler, a = cluster.cluster.scheduler, mp.asarray(VALUES, chunks=8)
    with dask.annotate(workers=[1]):
        theirs = 2 * a
    ours, theirs = (3 * a).persist(), theirs.persist()
    distributed.wait([ours, theirs])
    gone = scheduler.aliases[1]
    cluster.sync(cluster.cluster.workers[1].close)
    until(lambda: scheduler.unrunnable)
    successor = cluster.sync(join)
    try:
        for array, addresses in ((ours, set(scheduler.workers)), (theirs, {gone})):
            tasks = [scheduler.tasks[future.key] for future in distributed.futures_of(array)]
            assert {at for task in tasks for at in task.worker_restrictions} == addresses
    finally:
        cluster.sync(successor.close)


def test_a_worker_that_lacks_the_package_is_named_at_the_call_and_lives(cluster):
    program = (
        "import sys; sys.modules['dask_gemm_mp'] = None; "
        "from distributed.cli.dask_worker import main; main()"
    )
    options = [
        "--no-nanny",
        "--no-dashboard",
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--name",
        "bare",
    ]
    command = [sys.executable, "-c", program, cluster.scheduler.address, *options]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            cluster.wait_for_workers(3, 120)
            address = cluster.cluster.scheduler.aliases["bare"]
            for call in (plugin.prepare_cluster, lambda: mp.gemm(VALUES, VALUES)):
                with pytest.raises(ImportError, match=f"{address} cannot import dask_gemm_mp"):
                    call()
            assert cluster.submit(abs, -1, workers=[address]).result(60) == 1
        finally:
            process.kill()
    until(lambda: address not in cluster.cluster.scheduler.workers)
    multiply()


def gone(*args, **kwargs):
    raise AttributeError("gone from Dask")


def test_a_failure_of_spans_keeps_the_order_and_warns_nobody(cluster, monkeypatch):
    monkeypatch.setattr(plugin.Placement, "_open_span", gone)
    spy = spy_on(cluster)
    multiply()
    assert_ordered_by_round(spy)
    assert not cluster.get_events(plugin.FAILURES)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (plugin.Placement, "start", gone, "gone from Dask"),
        (plugin.Placement, "_restrict", gone, "gone from Dask"),
        (plugin.Placement, "_forbid_stealing", gone, "gone from Dask"),
        (plugin, "_order_by_round", gone, "gone from Dask"),
        (plugin, "_pin_of", lambda task: None, "pins did not reach"),
        (plugin.Placement, "update_graph", lambda *_, **__: None, "pins did not reach"),
    ],
)
def test_broken_placement_warns_once_and_the_answer_is_right(
    cluster, monkeypatch, owner, name, broken, cause
):
    monkeypatch.setattr(owner, name, broken)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        multiply()
        multiply(2)
        give_up = time.monotonic() + 10
        while not caught and time.monotonic() < give_up:
            time.sleep(0.01)
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert "cannot place its tasks" in message
    assert cause in message
