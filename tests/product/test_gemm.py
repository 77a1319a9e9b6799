"""Products without tol: the BLAS grid, the precision rules and the plan."""

import itertools
import threading
from collections import Counter

import dask
import dask.array as da
import dask.order
import numpy as np
import pytest
from dask.utils import key_split
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu
from dask_gemm_mp.tile import scaling
from support import ALL_SIX, FORMATS, error, normal

SIZES = (0, 1, 2, 3, 5, 9)


def prefixes(array):
    return Counter(key_split(key) for key in array.expr.hlg)


@pytest.mark.parametrize("tile", [1, 2, 4, 16])
@pytest.mark.parametrize("m", SIZES)
def test_reference_blas_grid(m, tile):
    """Every shape meets every α, β and transposition once over the four tile sizes."""
    cases = list(itertools.product((0, 1, 0.7), (0, 1, 1.3), (False, True), (False, True)))
    for shape, (k, n) in enumerate(itertools.product(SIZES, SIZES)):
        fmt = FORMATS[shape % 2]
        a, b, c = (normal(*s, seed=i).astype(fmt) for i, s in enumerate([(m, k), (k, n), (m, n)]))
        lefts, rights = ((mp.asarray(x, tile), mp.asarray(x.T, tile).T) for x in (a, b))
        addend, (a, b, c) = mp.asarray(c, tile), (x.astype(np.longdouble) for x in (a, b, c))
        for alpha, beta, flip_a, flip_b in np.random.default_rng(shape).permutation(cases)[
            [1, 2, 4, 16].index(tile) :: 4
        ]:
            left, right = lefts[int(flip_a)], rights[int(flip_b)]
            result = mp.gemm(left, right, addend, alpha=alpha, beta=beta).compute(scheduler="sync")
            bound = np.finfo(fmt).eps * (alpha * abs(a) @ abs(b) + beta * abs(c))
            assert result.dtype == fmt
            assert result.shape == (m, n)
            assert (abs(result - (alpha * a @ b + beta * c)) <= 16 * bound).all()


tilings = st.lists(st.integers(0, 9), min_size=1, max_size=6).map(tuple)


@settings(max_examples=70)
@given(
    tiles=st.tuples(tilings, tilings, tilings),
    grid=st.none() | st.tuples(st.integers(1, 4), st.integers(1, 4)),
    side=st.sampled_from([2, 8, 2048]),
    look_ahead=st.integers(1, 3),
    threads=st.sampled_from([1, 2, 12]),
    flips=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    compute=st.sampled_from([None, "operands", "float64", "bf16"]),
    seed=st.integers(0, 99),
)
def test_any_schedule_gives_the_product(
    tiles, grid, side, look_ahead, threads, flips, compute, seed
):
    def operand(rows, cols, flip, seed):
        rows, cols = (cols, rows) if flip else (rows, cols)
        x = mp.asarray(normal(sum(rows), sum(cols), seed=seed), (rows, cols), ALL_SIX, seed=seed)
        x = x.persist() if seed % 3 == 0 else x
        return x.T if flip else x

    knobs = {"gemm-mp.block-side": side, "gemm-mp.look-ahead": look_ahead, "num_workers": threads}
    with dask.config.set(knobs):
        shapes = tiles[:2], tiles[1:], tiles[::2]
        a, b, c = (operand(*s, flips[n], seed + n) for n, s in enumerate(shapes))
        options = {"alpha": 0.7, "beta": -1.3, "precision": "50D:50S", "compute": compute}
        result = mp.gemm(a, b, c, grid=grid, **options)
        sent = mp.gemm(a, b, c, grid=grid, conversion="sender", **options)
        plan = mp.plan(a, b, c, grid=grid, **options)
        with mp.profile() as profile:
            values = result.compute()
    a, b, c = a.compute(), b.compute(), c.compute()
    bound = 1e-6 * (abs(a) @ abs(b) + abs(c))
    assert (abs(values - (0.7 * a @ b - 1.3 * c)) <= bound).all()
    np.testing.assert_array_equal(sent.compute(), values)
    assert {**profile.flops, "skipped": 0} == plan.flops
    assert plan.n_tasks == len(result.expr.hlg) or not profile.flops


@pytest.mark.parametrize(
    ("a", "b", "result", "runs"),
    [
        ("D", "S", "float64", "float64"),
        ("S", "S", "float32", "float32"),
        ("H", "B", "float32", "float32"),
        ("Q", "E", "float32", "float32"),
    ],
)
def test_defaults_follow_the_operands(a, b, result, runs):
    left, right = (mp.asarray(np.ones((4, 4), np.float32), 2, p) for p in (a, b))
    product, plan = left @ right, mp.plan(left, right)
    assert (product.precision.shares, product.dtype) == ({result: 1.0}, result)
    assert plan.flops == {runs: 128, "skipped": 0}
    assert plan.precision == product.precision


def test_default_map_is_the_widest_of_row_and_column():
    a = mp.asarray(np.ones((2, 2)), 1, [["D", "H"], ["S", "Q"]])
    b = mp.asarray(np.ones((2, 2)), 1, [["H", "S"], ["H", "D"]])
    assert (a @ b).precision == mp.PrecisionMap([["D", "D"], ["S", "D"]])
    assert mp.plan(a, b).flops == {"float64": 8, "float32": 8, "skipped": 0}


def test_c_or_precision_make_the_output_decide():
    a, c = mp.asarray(normal(8, 8), 4), mp.asarray(normal(8, 8), 4, [["D", "S"], ["H", "Q"]])
    for options in ({"C": c}, {"precision": c.precision}):
        assert mp.gemm(a, a, **options).precision == c.precision
        assert mp.plan(a, a, **options).flops == {"float64": 256, "float32": 768, "skipped": 0}
        assert mp.plan(a, a, compute="operands", **options).flops["float64"] == 1024
    assert mp.gemm(a, a, c, compute="S").precision == mp.PrecisionMap([["D", "S"], ["S", "S"]])
    assert mp.gemm(a, a, precision="H", compute="D").precision.shares == {"float16": 1.0}


def test_a_tile_that_c_dropped_does_not_drop_the_product():
    a = normal(8, 8)
    assert error(mp.gemm(mp.asarray(a, 4), a, mp.eye(8, 4)), a @ a + np.eye(8)) < 1e-14


def test_the_compute_format_is_really_used():
    a = normal(64, 64)
    assert 1e-8 < error(mp.gemm(a, a, compute="float32"), a @ a) < 1e-6
    single = a.astype(np.float32)
    assert error(mp.gemm(single, single, compute="float64"), single.astype(float) @ single) < 1e-15


@pytest.mark.parametrize("compute", ["tf32", "float16", "e4m3"])
def test_the_plan_says_when_a_cpu_lacks_a_format(compute, no_compute):
    plan = mp.plan(np.eye(2), np.eye(2), compute=compute)
    assert plan.flops == {"float32": 16, "skipped": 0}
    assert "run in float32 on cpu" in str(plan)


def test_tasks_are_named_by_their_format(no_compute):
    a = mp.standard_normal((64, 64), 8, "50D:50S")
    assert set(prefixes(a @ a)) == {"standard_normal", "gemm_mixed"}
    assert set(prefixes(mp.gemm(a, a, precision="D"))) == {"standard_normal", "gemm_fp64"}
    assert set(prefixes(mp.gemm(a, a, precision="S"))) == {"standard_normal", "gemm_fp32"}


@pytest.mark.parametrize("grid", [(1, 1), (1, 2), (2, 2), (2, 3), (4, 4)])
def test_bytes_moved_is_summas(grid, no_compute):
    a, b = mp.standard_normal((96, 120), 8, "80D:20S"), mp.standard_normal((120, 72), 8, "H")
    expected = a.nbytes * (grid[1] - 1) + b.nbytes * (grid[0] - 1)
    assert mp.plan(a, b, grid=grid).bytes_moved == expected


def test_the_large_operand_of_a_thin_product_stays_put(no_compute):
    tall = mp.standard_normal((200_000, 512), (4000, 512))
    gram = mp.plan(tall.T, mp.standard_normal(tall.shape, tall.chunks, seed=1), grid=(4, 1))
    assert gram.bytes_moved == 3 * 8 * 512**2
    assert gram.imbalance < 1.1
    square = mp.standard_normal((8192, 8192), 512)
    assert mp.plan(square, np.ones(8192), grid=(2, 2)).bytes_moved < square.nbytes / 1000


@pytest.mark.parametrize("options", [{}, {"precision": "50D:50S", "conversion": "sender"}])
def test_a_worker_has_few_tasks_however_large_the_grid(options, no_compute):
    a, b, c = (mp.standard_normal((262_144,) * 2, 2048, "S", seed=s) for s in range(3))
    assert mp.plan(a, b, c, grid=(16, 16), **options).n_tasks <= 24 * 256


def test_many_threads_are_kept_full(no_compute):
    with dask.config.set(num_workers=48):
        a = mp.standard_normal((8192, 8192), 1024)
        [task] = [t for key, t in (a @ a).expr.hlg.items() if key_split(key) == "gemm_fp64"]
        assert task.pin.threads == 48
        assert task.args[0].threaded
        tall = mp.standard_normal((400_000, 512), (4000, 512))
        assert prefixes(tall.T @ tall)["gemm_fp64"] >= 48


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("options", [{"compute": "D"}, {"precision": "50D:50S"}, {"tol": 1e-5}])
@pytest.mark.parametrize("symmetric", [False, True])
def test_one_task_shares_its_blas_calls_among_threads(monkeypatch, threads, options, symmetric):
    seen, gemm, shared = set(), cpu.gemm, threading.Event()

    def spy(*arguments):
        seen.add(threading.get_ident())
        if len(seen) == 1 and not symmetric:
            shared.wait(5)  # On a busy machine, one thread could otherwise take every call.
        shared.set()
        gemm(*arguments)

    monkeypatch.setattr(cpu, "gemm", spy)
    with dask.config.set(num_workers=threads):
        a = mp.asarray(normal(1100, 150), (200, 64), "50D:50S").persist()
        b = a.T if symmetric else mp.asarray(normal(150, 1000, seed=1), (64, 700)).persist()
        first, second = (mp.gemm(a, b, **options).compute() for _ in range(2))
    assert error(first, a.compute() @ b.compute()) < 1e-6
    np.testing.assert_array_equal(first, second)
    assert len(seen) > 1 or symmetric


def test_each_operand_tile_is_converted_once_for_each_format(monkeypatch):
    written, write = Counter(), scaling.write_operand
    monkeypatch.setattr(
        scaling, "write_operand", lambda t, f, out: (written.update([(id(t), f)]), write(t, f, out))
    )
    a, b = (mp.standard_normal((4200, 64), (420, 16), "H", seed=s).persist() for s in (0, 1))
    b = mp.asarray(b.compute().T, (16, 420), "H").persist()
    mp.gemm(a, b, precision="50D:50S").compute()
    assert list(written.values()) == [1] * (2 * 2 * 10 * 4)


def test_out_of_core_takes_one_task_for_each_block(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.runtime.workers.MEMORY_LIMIT", 20 * 10**6)
    a, b = (mp.standard_normal((1000, 1000), 50, seed=s) for s in (0, 1))
    assert "out of core" in str(mp.plan(a, b))
    product = a @ b
    assert 1 < len(product.expr.output_keys) == prefixes(product)["gemm_fp64"]
    assert error(product, a.compute() @ b.compute()) < 1e-14


@pytest.mark.parametrize("options", [{}, {"grid": (2, 3)}, {"tol": 1e-5}, {"precision": "H"}])
@pytest.mark.parametrize(
    "wrap", [lambda x: mp.asarray(x, 8, "50D:50S"), lambda x: da.from_array(x, 8)]
)
def test_a_matrix_times_its_transpose_is_half_the_work_and_symmetric(wrap, options):
    with dask.config.set({"gemm-mp.block-side": 16}):
        x = wrap(normal(90, 70))
        values = x.compute()
        for pair, exact in [((x.T, x), values.T @ values), ((x, x.T), values @ values.T)]:
            result, plan = mp.gemm(*pair, **options).compute(), mp.plan(*pair, **options)
            np.testing.assert_array_equal(result, result.T)
            assert error(result, exact) < (1e-3 if "precision" in options else 1e-5)
            assert plan.flops["skipped"] > 0.43 * sum(plan.flops.values())


def test_an_unsymmetric_map_or_addend_takes_the_general_path():
    x, c = mp.asarray(normal(16, 16), 4), normal(16, 16, seed=1)
    exact = x.compute().T @ x.compute()
    assert error(mp.gemm(x.T, x, c), exact + c) < 1e-14
    assert error(mp.gemm(x.T, x, precision="50D:50S"), exact) < 1e-6


@pytest.mark.parametrize("mix", ["100D:0S", "80D:20S", "50D:50S"])
def test_the_papers_matrix_plans_small(mix, no_compute):
    a, b, c = (mp.standard_normal((102_400,) * 2, 1024, mix, seed=s) for s in range(3))
    plan = mp.plan(a, b, c, grid=(8, 8))
    assert plan.n_tasks <= (7000 if mix == "50D:50S" else 15_000)
    assert plan.imbalance <= (1.09 if mix == "100D:0S" else 1.055 if mix == "80D:20S" else 1.05)
    assert plan.peak_memory < 8 * 2**30
    # Each tile of the result takes 100 products of dense tiles, in its own format.
    tiles = Counter(np.ravel(plan.precision.names).tolist())
    assert tiles.total() == 100**2
    expected = {name: count * 100 * 2 * 1024**3 for name, count in tiles.items()}
    assert plan.flops == {**expected, "skipped": 0}


def test_what_cannot_fit_is_refused_at_the_call(no_compute):
    huge = mp.standard_normal((10**6, 10**6), -1)
    with pytest.raises(MemoryError, match=r"needs [\d.]+ TiB.*a worker has.*chunks=\d+"):
        huge @ huge
    assert "smaller tiles" in str(mp.plan(huge, huge))


def test_the_zero_tiles_of_a_float64_addend_do_not_narrow_the_result():
    a = mp.asarray(normal(8, 8).astype(np.float32), 4)
    assert mp.gemm(a, a, mp.eye(8, 4)).precision.shares == {"float64": 1.0}
