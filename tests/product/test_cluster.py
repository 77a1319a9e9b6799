"""Products on real worker processes."""

import gc
import time

import dask
import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import futures_of, get_task_stream, wait

import dask_gemm_mp as mp
from support import ALL_SIX, FORMATS, bytes_sent, error, normal, stock_cluster, watch_memory


def held(*arrays):
    arrays = [array.persist() for array in arrays]
    wait(arrays)
    return arrays


def holders(client, array):
    """The names of the workers that have each block, in the order of its keys."""
    names = {a: w["name"] for a, w in client.scheduler_info(-1)["workers"].items()}
    who_has = client.who_has(futures_of(array))
    return [[names[address] for address in who_has[key]] for key in array.expr.output_keys]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.05)


@pytest.mark.parametrize("precision", [*FORMATS, ALL_SIX])
def test_every_format_travels(client, precision):
    a, b = held(*(mp.standard_normal((300, 300), 70, precision, seed=s) for s in (0, 1)))
    assert error(a @ b.T, a.compute() @ b.compute().T) < 1e-6


def test_tiles_stay_on_their_cyclic_owners(client):
    with dask.config.set({"gemm-mp.block-side": 64}):  # One tile to a block.
        a, b = held(*(mp.standard_normal((256, 256), 64, seed=s) for s in (0, 1)))
        [c] = held(a @ b)
    for array in (a, b, c):
        assert holders(client, array) == [[j % 2] for i in range(4) for j in range(4)]


def test_placement_holds_under_further_dask_array_work(client):
    with dask.config.set({"gemm-mp.block-side": 32}):
        a, b = held(*(mp.standard_normal((256, 256), 64, "50D:50S", seed=s) for s in (0, 1)))
        total = (mp.gemm(a, b, precision="50D:50S").to_dask() ** 2).sum()
    with get_task_stream() as stream:
        assert total.compute() == pytest.approx(((a.compute() @ b.compute()) ** 2).sum(), rel=1e-6)
    names = {a: w["name"] for a, w in client.scheduler_info(-1)["workers"].items()}
    updates = [t for t in stream.data if key_split(t["key"]) == "gemm_mixed"]
    assert {names[t["worker"]] for t in updates} == {0, 1}
    assert all(names[t["worker"]] == t["key"][2] % 2 for t in updates)


def test_an_array_made_before_the_cluster_is_spread_over_it(client):
    with dask.config.set(scheduler="sync"):
        early = 2 * mp.standard_normal((128, 128), 32)
    assert {name for [name] in holders(client, *held(early))} == {0, 1}
    assert mp.plan(early, early).grid == (1, 2)


def test_it_works_without_the_scheduler_plugin(client):
    a = mp.standard_normal((128, 128), 32)
    expected, name = (a @ a).compute(), "dask-gemm-mp-placement"
    plugin = client.cluster.scheduler.plugins.pop(name)
    try:
        np.testing.assert_array_equal((a @ a).compute(), expected)
    finally:
        client.cluster.scheduler.plugins[name] = plugin


def test_the_users_annotations_reach_the_scheduler(client):
    a = mp.standard_normal((64, 64), 16, seed=11)
    with dask.annotate(retries=3, workers=[1]):
        product = a @ a
    with get_task_stream() as stream:
        product.compute()
    assert len({t["worker"] for t in stream.data if "gemm" in t["key"][0]}) == 1
    [product] = held(product)
    assert {client.cluster.scheduler.tasks[key].retries for key in product.expr.output_keys} == {3}
    assert {name for [name] in holders(client, product)} == {1}


def test_tol_and_its_profile(client):
    """Tiles this small stay dense. A plan cannot know in which formats factors are multiplied."""
    [k] = held(mp.testing.covariance(512, "exponential", 0.03, chunks=16, tol=1e-10))
    assert (k.ranks < 0).all()
    plan, dense = mp.plan(k, k, tol=1e-8), k.compute()
    with mp.profile() as profile:
        [product] = held(mp.gemm(k, k, tol=1e-8))
    assert profile.error == pytest.approx(error(product, dense @ dense), rel=0.5)
    assert profile.error < 1e-8
    assert profile.flops["float32"] == plan.flops["float32"]
    assert 0 <= profile.flops["float64"] - plan.flops["float64"] < 0.1 * plan.flops["float32"]
    assert profile.bytes_moved == pytest.approx(plan.bytes_moved, rel=0.2)


def test_a_warning_on_a_worker_reaches_the_user(client):
    a = np.full((8, 4096), 1e-8)
    a[:, ::256] = 1
    with pytest.warns(mp.AccuracyWarning, match="may miss"):
        mp.gemm(a, a.T.copy(), tol=3e-15).compute()


def test_gram_matrix_is_float64_on_every_worker(client):
    tall = (1000 + normal(20_000, 12)).astype(np.float32)
    [x] = held(mp.asarray(tall, (1000, 12)))
    before = bytes_sent(client)
    with mp.profile() as profile:
        [gram] = held(mp.gemm(x.T, x, compute="float64"))
    assert bytes_sent(client) - before < x.nbytes / 50
    assert set(profile.flops) == {"float64"}
    assert error(gram, tall.astype(np.longdouble).T @ tall) < 1e-15


def test_matvec_leaves_tiles_where_they_are(client):
    [a] = held(mp.standard_normal((600, 400), 100, "50D:50H"))
    before, v, w = bytes_sent(client), normal(400), normal(600)
    results = a.matvec(v), a.rmatvec(w), (a @ v).compute()
    assert bytes_sent(client) - before < a.nbytes / 10
    for result, exact in zip(
        results, [a.compute() @ v, w @ a.compute(), a.compute() @ v], strict=True
    ):
        assert error(result, exact) < 1e-14


def test_algebra_across_workers(client):
    x = normal(90, 90)
    [a], d = held(mp.asarray(x, 16)), da.from_array(x, 25).persist()
    result = (a - 2 * a.T)[7:, ::2].rechunk(20).mp_matmul(d[:45], grid=(2, 2))
    assert error(result, (x - 2 * x.T)[7:, ::2] @ x[:45]) < 1e-14
    assert client.compute(a.T).result().tolist() == x.T.tolist()


def test_fifty_rounds_stay_flat(client):
    scheduler = client.cluster.scheduler
    eventually(lambda: not scheduler.tasks)
    [p] = held(mp.asarray(np.full((64, 64), 1 / 64), 16))
    for _ in range(50):
        p = (p @ p).persist()
        assert len(p.expr.hlg) == len(p.expr.output_keys)
    wait(p)
    eventually(lambda: sum(w.nbytes for w in scheduler.workers.values()) < 1.1 * p.nbytes)
    assert error(p, np.full((64, 64), 1 / 64)) < 1e-12


def test_a_tile_functions_exception_reaches_the_user_with_its_index(client):
    def broken(rows, cols):
        if (rows.start, cols.start) == (4, 8):
            raise ZeroDivisionError("no such point")
        return np.ones((4, 4))

    a = mp.from_function(broken, (16, 16), 4)
    with pytest.raises(ZeroDivisionError, match=r"no such point \(in tile \(1, 2\)"):
        (a @ a).compute()


def test_cancelling_frees_everything(client):
    scheduler = client.cluster.scheduler
    with dask.config.set({"gemm-mp.block-side": 256}):
        a = mp.standard_normal((4096, 4096), 256)
        product = (a @ a).persist()
    wait(futures_of(product), return_when="FIRST_COMPLETED")
    assert not all(future.done() for future in futures_of(product))
    client.cancel(product)
    eventually(lambda: not scheduler.tasks)
    eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))


@pytest.mark.slow
def test_a_million_tile_products_through_a_real_scheduler(client):
    a, b = (mp.standard_normal((400, 400), 4, "50D:50S", seed=s) for s in (0, 1))
    product = mp.gemm(a, b, precision="50D:50S", grid=(8, 8))
    assert len(product.expr.hlg) < 2000
    assert error(product, a.compute() @ b.compute()) < 1e-6


def test_memory_stays_within_13_of_operands_and_result(client):
    with dask.config.set({"gemm-mp.block-side": 512}):
        a, b = held(*(mp.standard_normal((2048, 2048), 256, seed=s) for s in (0, 1)))
        with watch_memory(client) as peaks:
            held(a @ b)
    assert 1 <= max(peaks.values()) / (1.5 * a.nbytes) <= 1.3


@pytest.mark.slow
class TestOnATwoByTwoGrid:
    @pytest.fixture(scope="class")
    @classmethod
    def four(cls):
        with stock_cluster(4) as client, dask.config.set({"gemm-mp.block-side": 256}):
            yield client

    @pytest.mark.parametrize(
        ("precision", "options"),
        [
            ("D", {}),
            (ALL_SIX, {"precision": "50D:50S"}),
            ("D", {"precision": "S", "conversion": "sender"}),
            ("D", {"tol": 1e-5}),
        ],
    )
    def test_the_plan_predicts_bytes_and_bounds_memory(self, four, precision, options):
        eventually(lambda: not four.cluster.scheduler.tasks)
        a, b = held(*(mp.standard_normal((1024, 1024), 128, precision, seed=s) for s in (0, 1)))
        plan, product = mp.plan(a, b, **options), mp.gemm(a, b, **options)
        before = bytes_sent(four)
        with watch_memory(four) as peaks:
            held(product)
        assert plan.grid == (2, 2)
        assert bytes_sent(four) - before == pytest.approx(plan.bytes_moved, rel=0.2)
        assert plan.peak_memory / 3 < max(peaks.values()) <= plan.peak_memory

    def test_the_sender_moves_half_the_bytes_for_the_same_bits(self, four):
        a, b = held(*(mp.standard_normal((1024, 1024), 128, seed=s) for s in (0, 1)))
        moved, results = [], []
        for conversion in ("receiver", "sender"):
            before = bytes_sent(four)
            [product] = held(mp.gemm(a, b, precision="float32", conversion=conversion))
            moved.append(bytes_sent(four) - before)
            results.append(product.compute())
        assert moved[1] <= 0.6 * moved[0]
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "product",
    [lambda a: a @ a, lambda a: a.T @ a, lambda a: mp.gemm(a, a, tol=1e-5), lambda a: (a @ a).T],
)
def test_cancelling_a_product_leaves_the_clients_other_data(client, product):
    [keep] = held(da.ones(4))
    with dask.config.set({"gemm-mp.block-side": 64}):
        lazy = product(mp.standard_normal((1024, 1024), 64))
    assert not set(lazy.expr.output_keys) & {
        k for t in lazy.expr.hlg.values() for k in getattr(t, "dependencies", ())
    }
    client.cancel(lazy.persist())
    assert keep.sum().compute() == 4
