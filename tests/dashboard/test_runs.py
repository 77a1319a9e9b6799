"""How the workers' reports become runs, and what the page and a profile count in them."""

import itertools
import re
import time

import dask.array as da
import distributed
import numba
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend import meter
from dask_gemm_mp.dashboard.ledger import Ledger
from dask_gemm_mp.dashboard.monitor import Monitor
from dask_gemm_mp.dashboard.profiling import Profile
from dask_gemm_mp.dashboard.run import MOST_TASKS, SLOT, SLOTS, Run
from dask_gemm_mp.runtime import events, reporter
from dask_gemm_mp.tile.dense import compiled_loops
from dask_gemm_mp.tile.formats import INT8
from support import stock_cluster

NUMBERS = itertools.count()


def report(flops, start, stop, edge="", name="w"):
    return {
        "sender": name,
        "number": next(NUMBERS),
        "totals": [["flops", "float32", flops], ["kernel", "float32", stop - start]],
        "errors": [],
        "name": name,
        "threads": 1,
        "edges": [(edge, edge == "block")] if edge else [],
        "covers": [start, stop],
        "span": [start, stop],
        "tasks": [["gemm_fp32", start, start, stop, {"float32": stop - start}]],
    }


def flops_of(run):
    return run.by_worker["w"]["flops", "float32"]


def test_ledger_spreads_flops_over_the_time_they_took_and_counts_a_report_once():
    book = Ledger()
    for same in [report(100.0, 8 * SLOT, 10.5 * SLOT)] * 2:
        book.add(same)
    history = book.runs[-1].history
    assert {n: slot["float32"] for n, slot in history.items()} == {8: 40, 9: 40, 10: 20}


def test_ledger_stays_small_and_parts_runs_at_pauses_and_at_profiles():
    book = Ledger()
    for n in range(5000):
        start = n / 10 + 5 * (n >= 1234)
        book.add(report(1.0, start, start + 0.1, edge="block" * (n >= 4000)))
    assert len(book.everything.history) <= SLOTS
    assert len(book.everything.tasks) <= MOST_TASKS
    assert flops_of(book.everything) == 5000
    assert [flops_of(run) for run in book.runs] == [1234, 4000 - 1234, 1000]
    assert book.everything.times("w") == pytest.approx({"float32": 500, "idle": 5})


def test_times_fit_the_run_when_more_threads_ran_than_a_worker_has():
    run = Run()
    for _ in range(3):
        run.add(report(1.0, 10, 12))
    assert run.times("w") == {"float32": 2, "idle": 0}


def other_work(start, stop, **options):
    totals = [["worker", "busy", stop - start]]
    return report(0, start, stop, **options) | {"totals": totals, "tasks": []}


def transfer(start, stop, **options):
    return other_work(start, stop, **options) | {"totals": [["worker", "sent", 8]], "span": []}


def ledger_of(*reports):
    book = Ledger()
    for each in reports:
        book.add(each)
    return book


def test_a_finished_run_stays_the_latest_and_does_not_change():
    book = ledger_of(report(1.0, 10, 11), transfer(11, 11.5))
    table = book.latest.table()
    assert book.latest.totals()["worker", "sent"] == 8
    book.workers["late"] = 4, 12.0
    book.add(transfer(15, 15.5))
    for start in range(20, 200, 5):
        book.add(other_work(start, start + 1))
    book.add(other_work(300, 301) | {"tasks": [["to_dask", 0, 300, 301, {"conversion": 1}]]})
    assert book.latest.table() == table
    assert [run.operations for run in book.runs] == [["product"], []]


def test_other_work_counts_before_and_between_our_tasks_but_not_long_after_them():
    book = ledger_of(
        other_work(0, 4),
        report(1.0, 4, 5),
        *(other_work(n, n + 1) for n in range(5, 15)),
        report(1.0, 15, 16),
        *(other_work(n, n + 1) for n in range(16, 100)),
    )
    (run,) = book.runs
    assert (run.start, run.stop) == (0, 19)
    assert run.by_worker["w"]["worker", "busy"] == 4 + 10 + 3


def test_a_block_is_one_run_and_a_report_from_before_it_stays_out():
    book = ledger_of(
        report(1.0, 10, 11, edge="before"),
        report(10.0, 11.5, 12, edge="block"),
        report(100.0, 10, 11, edge="before", name="slow"),
        report(1000.0, 50, 51, edge="block"),
    )
    assert [run.totals()["flops", "float32"] for run in book.runs] == [101, 1010]


def test_a_late_worker_stays_out_of_a_block_whose_end_was_heard_first():
    ended = other_work(11, 11, name="idle") | {"edges": [("block", True), ("after", False)]}
    book = ledger_of(ended | {"totals": []}, report(1.0, 10, 11, edge="block"))
    book.add(other_work(11, 12, name="late"))
    assert (book.latest.seconds, list(book.latest.threads)) == (1, ["w"])


@pytest.fixture
def own():
    with stock_cluster(2, processes=False) as client:
        yield client


def caught_up(client):
    """The scheduler's ledger, with all that the workers have done."""

    # Dask pickles this function, so a ledger in its closure would be a copy.
    def add_reports(reports, dask_scheduler):
        for each in reports:
            dask_scheduler.plugins[Monitor.name].ledger.add(each)

    for reports in client.run(reporter.report_now).values():
        client.run_on_scheduler(add_reports, reports)
    return client.cluster.scheduler.plugins[Monitor.name].ledger


def shares(html):
    table = html.partition("Share of time")[2].partition("</table>")[0]
    return re.findall(r"</span>([^<]+)</td>\s*<td[^>]*>([^<]+)</td>\s*<td[^>]*>([^<]+)<", table)


def test_the_page_and_a_profile_have_the_same_shares_whatever_follows(own):
    A = mp.standard_normal((64, 64), chunks=64)
    with mp.profile() as profile:
        C = (A @ A).persist()
        distributed.wait(C)
    run = caught_up(own).latest
    table = run.table()
    assert len(run.threads) == 2
    assert {"float64", "idle"} <= {name for name, *_ in shares(table)}
    assert shares(profile._repr_html_()) == shares(table)

    own.cluster.scale(3)
    own.wait_for_workers(3, 60)
    repr(C), C._repr_html_(), C.compute(), da.ones(8, chunks=2).sum().compute()
    assert caught_up(own).latest.table() == table


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_clusters_first_product_counts_the_loading_of_its_chunks(joins_late):
    def load(chunk):
        time.sleep(0.2)
        return chunk

    with mp.cluster(1, threads_per_worker=1, processes=False, dashboard_address=None) as client:
        if joins_late:
            client.cluster.sync(client.cluster.scale_down, list(client.cluster.workers))
            client.cluster.scale(1)
            client.wait_for_workers(1, 60)
        deadline = time.monotonic() + 30
        (worker,) = client.cluster.workers.values()
        while reporter.TOPIC not in worker.plugins and time.monotonic() < deadline:
            time.sleep(0.01)
        x = da.ones((8, 8), chunks=(4, 8)).map_blocks(load, meta=np.empty((0, 0)))
        mp.gemm(x, x).compute()
        assert caught_up(client).latest.seconds >= 0.4


def test_a_worker_that_retires_reports_its_last_moments(own):
    def short_task():
        with events.measure_task("short"):
            meter.count("flops", "float32", 7)

    mp.eye(2).compute()
    address = next(iter(own.nthreads()))
    own.submit(short_task, workers=address, pure=False).result()
    worker = next(w for w in own.cluster.workers.values() if w.address == address)
    own.cluster.sync(own.cluster.scheduler.remove_worker, address, stimulus_id="test")
    own.cluster.sync(worker.finished)
    assert caught_up(own).everything.totals()["flops", "float32"] == 7


def test_compiling_has_its_own_row():
    assert compiled_loops()
    loop = numba.njit(lambda x: x + 1)
    with mp.profile() as profile, events.measure_task("task"), meter.timed("check", "probes"):
        assert loop(1) == 2
    # Numba's own timer runs for about as long as it holds its lock.
    compiler_seconds = loop.get_metadata(loop.signatures[0])["timers"]["compiler_lock"]
    assert profile.compile_time >= compiler_seconds / 2
    assert profile.check_time + profile.compile_time <= profile.wall_time
    assert "compiling" in repr(profile)
    assert "compiling" in [name for name, *_ in shares(profile._repr_html_())]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_of_stacks_has_its_flops(own, dtype):
    a, b = np.ones((3, 1, 4, 5), dtype), np.ones((2, 5, 6), dtype)
    with mp.profile() as profile:
        mp.gemm(a, b).compute()
    flops = 2 * (3 * 2) * 4 * 5 * 6
    assert profile.flops == {dtype: flops}
    run = caught_up(own).latest
    assert (run.totals()["flops", dtype], run.operations) == (flops, ["product of stacks"])


def test_a_profile_and_a_run_count_int8():
    int8 = report(0, 10, 12)
    int8["totals"] = [["flops", "int8", 8e9], ["kernel", "int8", 1.5], ["convert", "int8", 0.5]]
    int8["tasks"] = [["gemm_int8", 10, 10, 12, {"int8": 1.5, "conversion": 0.5}]]
    run, profile = Run(), Profile()
    run.add(int8)
    profile._add(int8)
    assert run.times("w") == {"int8": 1.5, "conversion": 0.5, "idle": 0}
    assert profile.flops == {"int8": 8e9}
    assert re.search(r"int8 +8.00 Gflop at 5.3 Gflop/s", repr(profile))
    assert INT8.colour in profile._repr_html_()
