"""`mp.pairs` on worker processes: what travels, what is left behind, and workers that die."""

import sys
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream

import dask_gemm_mp as mp
from dask_gemm_mp.pairs import limits, panels
from dask_gemm_mp.pairs.session import Session
from support import normal, stock_cluster
from support.all_pairs import assert_is_answer, small_panels, whole_numbers
from support.midway import forking, kill, stalling, until
from support.mpi import run_mpi


def test_a_large_array_travels_apart_from_the_graph(client):
    # Dask warns of a graph above 10 MB, and warnings fail a test.
    x = np.random.default_rng(0).integers(-3, 4, (24_000, 64))
    found = mp.pairs(x[[5, 23_000]], x, metric="cosine", top=1)
    assert found.indices.tolist() == [5, 23_000]


def test_both_workers_compare_and_a_profile_counts_it(client):
    x = whole_numbers(120, 8)
    with small_panels(15), get_task_stream(client) as stream, mp.profile() as profile:
        mp.pairs(x, whole_numbers(30, 8), top=1)
    prefixes = {}
    for task in stream.data:
        prefixes.setdefault(task["worker"], set()).add(task["key"][0].partition("-")[0])
    expected = {"pairs_prepare", "pairs_compare", "pairs_count", "pairs_result"}
    assert list(prefixes.values()) == [expected, expected]
    assert sum(profile.flops.values()) >= 2 * 120 * 30 * 8


def test_errors_reach_the_caller_and_leave_nothing_on_the_workers(client, monkeypatch):
    monkeypatch.setattr(panels, "_BYTES_IN_GRAPH", 0)
    monkeypatch.setattr(limits, "MEMORY_LIMIT", 2 * 10_000 * limits._PAIR_BYTES)
    earlier = set(client.cluster.scheduler.tasks)
    x = normal(200, 4)
    with small_panels(50):
        with pytest.raises(MemoryError, match="give above=") as refused:
            mp.pairs(x, above=-1)
        monkeypatch.setattr(limits.Limits, "check_sample", lambda *_: None)
        for above in (-10, 0.3):  # One worker has too many, and then only both together have.
            with pytest.raises(MemoryError, match="keeps too many pairs") as stopped:
                mp.pairs(x, above=above)
        x[150] = np.nan
        with pytest.raises(ValueError, match="Row 150 of X") as failed:
            mp.pairs(x, top=1)
    # The tracebacks still refer to the calls' variables.
    until(lambda: set(client.cluster.scheduler.tasks) <= earlier)
    del refused, stopped, failed


@pytest.mark.slow
def test_a_killed_worker_does_not_change_the_answer(monkeypatch):
    monkeypatch.setattr(panels, "_BYTES_IN_GRAPH", 0)
    x = whole_numbers(120, 8)
    with forking(), stock_cluster(2, silence_logs=60) as client, ThreadPoolExecutor(1) as thread:
        for given, held in [(x, True), (x, False), (da.from_array(x, 15), True)]:
            client.wait_for_workers(2, 60)
            with small_panels(15, held=held):
                with stalling(client, ("pairs_compare",), 1) as stalled:
                    running = thread.submit(mp.pairs, given, top=3)
                    until(stalled)
                    kill(client, stalled()[0])
                    assert not running.done()
                assert_is_answer(running.result(120), x, top=3)

        # Now one dies between two of the panels that it is being sent.
        client.wait_for_workers(2, 60)
        send = Session.send

        def send_and_kill(session, value, owner):
            monkeypatch.setattr(Session, "send", send)
            future = send(session, value, owner)
            kill(client, *client.who_has(future)[future.key])
            return future

        monkeypatch.setattr(Session, "send", send_and_kill)
        with small_panels(15):
            assert_is_answer(mp.pairs(x, top=3), x, top=3)


MPI_SCRIPT = """
import numpy as np, dask_gemm_mp as mp
x = np.random.default_rng(0).integers(-3, 4, (1200, 256))
full = x.astype(float) @ x.T
np.fill_diagonal(full, 0)
with mp.cluster(mpi=True, interface="lo", dashboard_address=None) as client:
    found = mp.pairs(x, above=200)
    print(len(client.nthreads()), found.nnz > 500, (found.toarray() == full * (full >= 200)).all())
"""


def test_mpi_ranks_give_the_pairs_of_the_full_product():
    job = run_mpi([sys.executable, "-c", MPI_SCRIPT], ranks=4, timeout=60)
    assert (job.returncode, job.stdout) == (0, "2 True True\n"), job.stderr
