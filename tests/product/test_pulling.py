"""Updates that pull their panels, on workers that share this process and talk over TCP."""

import asyncio
import gc
import threading
from collections import Counter
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from dask.utils import key_split
from distributed import futures_of, get_worker, wait

import dask_gemm_mp as mp
from dask_gemm_mp.backend import panels
from dask_gemm_mp.product.schedule import remainders, strategy
from dask_gemm_mp.product.sources import FromBlocks
from dask_gemm_mp.product.update import BlockSum
from dask_gemm_mp.runtime import panel_server, plugin, pulling, resuming
from support import bytes_sent, error, normal, stock_cluster
from support.midway import until

TILE = 8


@contextmanager
def grid_of(count, **options):
    options = {"processes": False, "memory_limit": "64GiB", "silence_logs": 50, **options}
    with stock_cluster(count, default=False, **options) as client:
        yield client


@contextmanager
def using(client):
    """Steps of one tile, so that even a small product has many rounds."""
    steps = strategy._make_steps
    with (
        client.as_current(),
        dask.config.set(scheduler="dask.distributed"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(strategy, "_make_steps", lambda problem, *_: steps(problem, False, TILE))
        patch.setattr(strategy, "_wanted_depth", lambda *_: TILE)
        patch.setattr(plugin, "CALM_SECONDS", 0.05)
        patch.setattr(pulling, "_DOUBT_SECONDS", 0.2)
        yield client


@pytest.fixture(scope="module")
def _nine():
    with grid_of(9) as client:
        yield client


@pytest.fixture
def nine(_nine):
    until(lambda: not _nine.cluster.scheduler.tasks or gc.collect() < 0)
    with using(_nine):
        yield _nine


def held(values):
    array = (mp.asarray(values, TILE) if isinstance(values, np.ndarray) else values).persist()
    wait(array)
    return array


def workers_of(client):
    return list(client.cluster.workers.values())


X, Y, Z = normal(75, 99), normal(99, 70, seed=1), normal(75, 70, seed=2)
BAND = np.triu(np.tril(normal(96, 96), 5), -5)


@pytest.mark.parametrize(
    "case",
    [
        lambda: ((held(X), held(Y)), {}, X @ Y),
        lambda: ((held(X.T.copy()).T, held(Y), held(Z)), {"beta": -2}, X @ Y - 2 * Z),
        lambda: ((a := held(X), a.T), {}, X @ X.T),
        lambda: ((held(X), held(Y)), {"precision": "S", "conversion": "sender"}, X @ Y),
        lambda: ((a := held(mp.asarray(BAND, TILE, tol=1e-14)), a + a), {}, 2 * BAND @ BAND),
        lambda: ((held(X) * Y[:, 0], held(Y)), {}, (X * Y[:, 0]) @ Y),
    ],
    ids=["plain", "transposed, with C", "symmetric", "narrowed", "skipping", "scaled"],
)
def test_only_the_planned_panels_travel(nine, case):
    operands, options, exact = case()
    operands = [x if x._matrix.has_scales else held(x) for x in operands]
    plan = mp.plan(*operands, **options)
    before = bytes_sent(nine)
    product = held(mp.gemm(*operands, **options))
    assert plan.grid == (3, 3)
    assert bytes_sent(nine) - before == pytest.approx(plan.bytes_moved, rel=0.05)
    assert error(product, exact) < (1e-6 if "precision" in options else 1e-13)
    for operand in operands:
        assert {len(holders) for holders in nine.who_has(futures_of(operand)).values()} == {1}


def test_a_failed_check_pulls_its_panels_again(nine, monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.product.check._pick_rows_to_redo", lambda x, _: x >= 0)
    product = mp.gemm(held(X), held(Y), tol=1e-5)
    with mp.profile() as profile:
        assert error(product, X @ Y) < 1e-7
    assert profile.flops["float64"] == profile.flops["float32"] > 0


def test_integers_near_the_limit_take_a_second_pass_over_all_rounds(nine):
    a = np.zeros((24, 48), np.int64)
    a[:, 0] = 2**26
    assert (mp.gemm(held(a), held(a.T.copy())).compute() == 2**52).all()
    a[:, -1] = 2**26
    with pytest.raises(OverflowError):
        mp.gemm(held(a), held(a.T.copy())).compute()


@pytest.mark.parametrize("look_ahead", [1, 2, 3])
def test_an_update_asks_only_for_the_rounds_that_it_may_hold(nine, monkeypatch, look_ahead):
    asked, multiplied, leads = Counter(), Counter(), []
    request, add = FromBlocks.request, BlockSum.add

    def counted_request(self, step):
        asked[get_worker().name] += 0.5  # A round asks for A and for B.
        leads.append(asked[get_worker().name] - multiplied[get_worker().name])
        return request(self, step)

    def counted_add(self, tiles):
        multiplied[get_worker().name] += 1
        add(self, tiles)

    monkeypatch.setattr(FromBlocks, "request", counted_request)
    monkeypatch.setattr(BlockSum, "add", counted_add)
    with dask.config.set({"gemm-mp.look-ahead": look_ahead}):
        held(held(X) @ held(Y))
    assert set(multiplied.values()) == {13}
    assert max(leads) == look_ahead


def test_products_at_once_and_slices_do_not_wait_for_each_other(nine):
    a, b = mp.asarray(X, TILE), mp.asarray(Y, TILE)
    first, second = a @ b, b.T @ a.T
    results = dask.compute(first, second, (first @ second)[:3, :5], (a @ (2 * b))[70:, :4])
    xy = X @ Y
    for result, exact in zip(
        results, [xy, xy.T, (xy @ xy.T)[:3, :5], 2 * xy[70:, :4]], strict=True
    ):
        assert error(result, exact) < 1e-13


@contextmanager
def stopped_halfway(monkeypatch, rounds=5):
    """Every update stops inside its next round after these. It yields the rounds by worker."""
    counts, add, go_on = Counter(), BlockSum.add, threading.Event()

    def counted(self, tiles):
        counts[get_worker().name] += 1
        if counts[get_worker().name] == rounds + 1:
            go_on.wait(60)
        add(self, tiles)

    monkeypatch.setattr(BlockSum, "add", counted)
    try:
        yield counts
    finally:
        go_on.set()


def test_a_cancelled_update_stops_early_and_leaves_nothing(nine, monkeypatch):
    a, b = held(X), held(Y)
    with stopped_halfway(monkeypatch) as counts:
        product = (a @ b).persist()
        until(lambda: list(counts.values()) == [6] * 9)
        nine.cancel(product)
        until(
            lambda: all(t.state == "cancelled" for w in workers_of(nine) for t in w.state.executing)
        )
    until(lambda: not any(w.state.executing for w in workers_of(nine)))
    until(lambda: not any(vars(w)[resuming.SET_ASIDE] for w in workers_of(nine)))
    assert set(counts.values()) == {6}


def test_a_lost_worker_costs_only_its_own_work_and_no_bit(monkeypatch):
    with grid_of(9) as client, using(client):
        a, b = (mp.standard_normal((96, 96), TILE, "50D:50S", seed=s) for s in (0, 1))
        product = a @ b
        expected = product.compute()
        until(lambda: not client.cluster.scheduler.tasks)
        with stopped_halfway(monkeypatch) as counts:
            running = product.persist()
            until(lambda: list(counts.values()) == [6] * 9)
            lost = client.cluster.workers[4]
            client.cluster.sync(lost.close, executor_wait=False)
            until(lambda: lost.address not in client.cluster.scheduler.workers)
        np.testing.assert_array_equal(running.compute(), expected)
    del counts[lost.name]
    # One of the eight has also run the lost update.
    assert sorted(counts.values()) == [12] * 7 + [24]


def test_a_holder_that_never_answers_is_given_up_once_the_block_has_left_it(nine, monkeypatch):
    monkeypatch.setattr(pulling, "_DOUBT_SECONDS", 0.01)
    block = futures_of(held(X))[0]
    [holder] = nine.who_has([block])[block.key]
    puller = pulling.Puller(workers_of(nine)[0], [block.key])

    async def ask(address, seconds):
        return await puller._while_held(address, block.key, asyncio.sleep(seconds, "panel"))

    assert nine.cluster.sync(ask, holder, 0.1) == "panel"
    with pytest.raises(OSError, match="no longer holds"):
        nine.cluster.sync(ask, "tcp://127.0.0.1:0", 1000)


def test_blocks_that_have_moved_are_found_and_served(nine, monkeypatch):
    """The new holder has run none of our tasks, and the scheduler first names the old one."""
    a, b = held(X), held(Y)
    group = pulling.Puller._group_by_holder
    wrong = workers_of(nine)[0].address

    async def first_wrong(self, keys):
        groups = await group(self, keys)
        if self._requests == 1:
            workers_of(nine)[1].handlers.pop(panel_server.OPERATION, None)
            return {wrong: list(keys)}
        return groups

    monkeypatch.setattr(pulling.Puller, "_group_by_holder", first_wrong)
    assert error(a @ b, X @ Y) < 1e-14


def test_cutting_and_unspilling_stay_off_the_event_loop(monkeypatch):
    on_loop, cut = [], panels.cut

    def note():
        on_loop.append(asyncio._get_running_loop() is not None)

    def noted_cut(*arguments):
        note()
        return cut(*arguments)

    with grid_of(2) as client, using(client):
        a, b = held(X), held(Y)
        monkeypatch.setattr(panels, "cut", noted_cut)
        spilled = [w.data for w in workers_of(client)]
        keys = {future.key for future in futures_of(a)}
        for data in spilled:
            for key in keys & set(data.fast):
                client.cluster.sync(asyncio.to_thread, data.fast.evict, key)
        server = panel_server.PanelServer.of(workers_of(client)[0])
        own = [key for key in keys if key in spilled[0].slow]
        load = spilled[0].slow.data.load
        monkeypatch.setattr(spilled[0].slow.data, "load", lambda x: (note(), load(x))[1])
        assert len(client.cluster.sync(server.read, own)) == len(own) > 0
        assert all(key in spilled[0].slow for key in own)
        monkeypatch.setattr(spilled[0].slow.data, "load", load)
        assert error(a @ b, X @ Y) < 1e-14
    assert len(on_loop) > len(own)
    assert not any(on_loop)


def test_an_error_in_cutting_reaches_the_user(nine, monkeypatch):
    a, b = held(X), held(Y)

    def fail(*_):
        raise MemoryError("no room for the panel")

    monkeypatch.setattr(panels, "cut", fail)
    with pytest.raises(MemoryError, match="no room for the panel"):
        (a @ b).compute()


def test_the_last_tiles_are_shared_out(nine, monkeypatch):
    x, y, z = normal(80, 192), normal(192, 80, seed=1), normal(80, 80, seed=2)
    operands = held(x), held(y), held(z)
    assert mp.plan(*operands).imbalance == pytest.approx(1.44)
    monkeypatch.setattr(remainders, "WORTH_BALANCING", 0)
    plan, product = mp.plan(*operands), mp.gemm(*operands)
    assert plan.imbalance < 1.1
    assert Counter(map(key_split, product.expr.hlg))["gemm_fp64"] == 9
    before = bytes_sent(nine)
    product = held(product)
    assert bytes_sent(nine) - before == pytest.approx(plan.bytes_moved, rel=0.05)
    assert product.chunks == operands[2].chunks
    assert error(product, x @ y + z) < 1e-14


def test_without_the_plugins_help_dask_sends_whole_blocks(nine, monkeypatch):
    a, b = held(X), held(Y)
    expected = (a @ b).compute()
    monkeypatch.delattr(nine.cluster.scheduler, "_task_to_msg")
    monkeypatch.setattr(pulling.Puller, "pull", None)
    np.testing.assert_array_equal(mp.gemm(a, b, alpha=2).compute(), 2 * expected)
