"""Sums and new tilings keep factors and zero tiles, also where the table is only a bound."""

from dataclasses import replace

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_gemm_mp as mp
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile.formats import exact_format
from dask_gemm_mp.tile.table import TileTable
from support import error, fake_cupy, normal

N, TILE, TOL = 384, 64, 1e-7
norm = np.linalg.norm


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def kernel(length, dtype=np.float64):
    """A symmetric matrix whose tiles fall in rank and norm away from the diagonal."""
    points = np.sort(np.random.default_rng(0).random(N))
    return ((1 + (np.subtract.outer(points, points) / length) ** 2) ** -3.0).astype(dtype)


def known_symmetric(x, tol):
    """`x` in a matrix that knows that it is symmetric."""
    numbers = np.arange(len(x))[:, None]
    return mp.from_kernel(
        lambda i, j: x[i.astype(int), j.astype(int).T], numbers, chunks=TILE, tol=tol, dtype=x.dtype
    )


def stored(length, tol=TOL, dtype=np.float64):
    return known_symmetric(kernel(length, dtype), tol)


@pytest.fixture(scope="module")
def pair():
    return stored(0.01), stored(0.03)


def bounded(a):
    """`a` with a table that tells nothing of its zero tiles and factors, as a product's does."""
    old = a._matrix.table
    codes = np.full_like(old.codes, exact_format(a.dtype).code)
    table = TileTable(
        old.chunks, codes, tol=old.tol, structure=old.structure, exact=False, log_size=old.log_norm
    )
    # Its dense tiles have the stated format.
    wide = mp.asarray(a.compute(), a.chunks)._matrix
    held = tiles_of(a)
    graph = {}
    for key, block in dict(mp.MixedArray(wide).persist().expr.hlg).items():
        dense = {k: t for k, t in block.tiles.items() if k in held}
        thin = {k: held[k] for k in dense if isinstance(held[k], LowRankTile)}
        graph[key] = type(block).collect(block.region, dense | thin)
    return mp.MixedArray(replace(wide.with_graph(graph), table=table))


def tiles_of(a):
    """The tiles that `a` really has, once they are checked against its table."""
    matrix, found = a._matrix, {}
    for block in dict(a.persist().expr.hlg).values():
        found |= (block.T if matrix.transposed else block).tiles
    table = matrix.table
    for index, tile in found.items():
        assert tile.nbytes <= table.bytes[index]
        if table.exact or table.ranks[index] >= 0:
            assert isinstance(tile, LowRankTile) == (table.ranks[index] >= 0)
    assert not table.exact or len(found) == np.count_nonzero(table.codes)
    return found


def held_bytes(a):
    return sum(tile.nbytes for tile in tiles_of(a).values())


def ranks(a):
    """The real ranks, with 0 for a zero tile and -1 for a dense one."""
    found = np.zeros(a.numblocks, int)
    for index, tile in tiles_of(a).items():
        found[index] = getattr(tile, "rank", -1)
    return found


def check_sum(result, x, y, tol):
    """`result` is x + y within the contract, and symmetric bit for bit if it says so."""
    values, scale = result.compute(), max(abs(x).max(), abs(y).max()) or 1
    x, y, got = (v.astype(float) / scale for v in (x, y, values))
    assert norm(got - (x + y)) <= tol * (norm(x) + norm(y))
    if result._matrix.table.structure == "symmetric":
        np.testing.assert_array_equal(values, values.T)


@pytest.mark.parametrize("seen", [lambda a: a, bounded], ids=["exact", "bounded"])
@pytest.mark.parametrize(("dtype", "tol"), [(float, 1e-3), (float, 1e-11), (np.float32, 1e-5)])
def test_a_sum_is_about_as_small_as_if_it_were_compressed_afterwards(seen, dtype, tol):
    a, b = (stored(length, tol, dtype) for length in (0.01, 0.03))
    x, y = a.compute(), b.compute()
    for sign, result in (1, seen(a) + seen(b)), (-1, a - seen(b)):
        assert result._matrix.table.structure == "symmetric"
        assert (result.dtype, result.persist().T.dtype, result.tol) == (dtype, dtype, tol)
        check_sum(result, x, sign * y, tol)
        found, best = ranks(result), ranks(mp.asarray(x + sign * y, TILE, tol=tol))
        both = (ranks(a) >= 0) & (ranks(b) >= 0)
        assert both.sum() >= 20
        assert (found[both] >= 0).all()
        assert found[both].sum() <= 1.3 * best[both].clip(0).sum() + both.sum()


def test_a_sum_of_symmetric_arrays_is_symmetric_though_no_table_says_so():
    a, b = (mp.asarray(kernel(length), TILE, tol=TOL) for length in (0.01, 0.03))
    values = (a - b).rechunk(100).compute()
    np.testing.assert_array_equal(values, values.T)


def test_a_sum_is_lazy_and_its_table_bounds_the_factors(pair, no_compute):
    a, b = pair
    assert (a + b).nbytes < 0.6 * 8 * N * N


def test_ranks_do_not_pile_up_in_a_loop():
    terms = [stored(length) for length in np.geomspace(0.005, 0.03, 10)]
    values = [term.compute() for term in terms]
    total, exact, allowed = terms[0], values[0], 0
    for step, weight in enumerate(normal(50, 1)[:, 0]):
        term = weight * values[step % 10]
        allowed += TOL * (norm(exact) + 2 * norm(term))
        total, exact = total + weight * terms[step % 10], exact + term
    total = total.persist()
    assert norm(total.compute() - exact) <= allowed
    best = ranks(mp.asarray(exact, TILE, tol=TOL))
    assert ranks(total).max() <= best.max() + 3
    assert ranks(total).clip(0).sum() <= 1.3 * best.clip(0).sum()
    assert (ranks(total) < 0).sum() == (best < 0).sum()


def test_equal_terms_add_no_rank_and_cancel_to_zero_tiles(pair):
    a = pair[1]
    own = ranks(a)
    assert (ranks(a + a + a) <= own).all()
    np.testing.assert_array_equal(ranks(a - a), np.minimum(own, 0))
    assert not (a - a).compute().any()
    check_sum(a - a * (1 + 1e-4), a.compute(), -(a * (1 + 1e-4)).compute(), TOL)


@pytest.mark.parametrize("scales", [(1e300, 3e299), (1e-300, -3e-300), (1e300, 1e-300)])
def test_sums_hold_at_the_ends_of_the_range(pair, scales):
    a, b = (x * scale for x, scale in zip(pair, scales, strict=True))
    check_sum(a + b, a.compute(), b.compute(), TOL)
    assert (ranks(a + b) < 0).sum() == (ranks(pair[0] + pair[1]) < 0).sum()


def test_a_term_with_a_finer_tol_than_recompression_can_meet_loses_nothing(pair):
    a = pair[0] + mp.asarray(np.zeros((N, N)), TILE, tol=1e-17)
    check_sum(a + pair[1], a.compute(), pair[1].compute(), 1e-15)
    assert held_bytes(a + pair[1]) < 0.6 * 8 * N * N


@pytest.mark.parametrize("seen", [lambda a: a, bounded], ids=["exact", "bounded"])
def test_nan_and_inf_stay_where_numpy_has_them(pair, seen):
    y = kernel(0.03)
    y[0, 0], y[3, 100], y[-1, 5] = np.nan, np.inf, np.nan
    a, b = seen(pair[0]), seen(mp.asarray(y, TILE, tol=TOL))
    x, y = a.compute(), b.compute()
    with np.errstate(all="ignore"):
        cases = [(a - b, x - y), (a * b, x * y), (a * np.inf, x * np.inf), (a / 0, x / 0)]
    for result, exact in cases:
        got, finite = result.compute(), np.isfinite(exact)
        np.testing.assert_array_equal(got[~finite], exact[~finite])
        assert norm(got[finite] - exact[finite]) <= TOL * (norm(x) + norm(kernel(0.03)))
    assert (ranks(a - b) > 0).sum() >= 10


def test_zero_tiles_and_factors_survive_where_the_table_is_a_bound(pair):
    a = bounded(pair[0])
    x, own, v = a.compute(), ranks(a), np.linspace(1, 2, N)
    assert {-1, 0, 1} <= set(np.sign(own).flat)
    for result, exact, expected in [
        (-a, -x, own),
        (a * 0.3 / 7, x * 0.3 / 7, own),
        (a * 4, 4 * x, own),
        (mp.eye(N, 100) - a, np.eye(N) - x, own),
        (a + np.eye(N), np.eye(N) + x, own),
        (a.T[TILE:, ::-1], x[TILE:, ::-1], own[1:, ::-1]),
        (a[3:], x[3:], own),
        (mp.asarray(a * v), x * v, own),
    ]:
        assert not result._matrix.table.exact
        assert error(result, exact) < 1e-15
        np.testing.assert_array_equal(ranks(result), expected)
    np.testing.assert_array_equal(a.diagonal().compute(), x.diagonal())
    # One row of factors is larger than its values.
    assert error(a[:1], x[:1]) < 1e-15
    np.testing.assert_array_equal(ranks(a[:1]), -abs(np.sign(own[:1])))
    assert error(mp.gemm(a, a, grid=(2, 2), compute="float32", precision="S"), x @ x) < 1e-6


@pytest.mark.parametrize("seen", [lambda a: a, bounded], ids=["exact", "bounded"])
@pytest.mark.parametrize(("dtype", "tol"), [(float, 1e-9), (np.float32, 1e-5)])
@pytest.mark.parametrize("chunks", [2 * TILE, 100, (TILE, 150)])
def test_merged_tiles_keep_every_direction(seen, dtype, tol, chunks):
    a = stored(0.02, tol, dtype)
    merged, x = seen(a).rechunk(chunks), a.compute()
    values = merged.compute()
    assert (merged.dtype, (merged.persist() * 1).dtype) == (dtype, dtype)
    assert error(values, x) < np.finfo(dtype).eps
    assert ranks(merged)[0, -1] >= 0
    assert (ranks(merged) > 0).any()
    if chunks != (TILE, 150):
        assert merged._matrix.table.structure == "symmetric"
        np.testing.assert_array_equal(values, values.T)
    assert error(mp.gemm(merged, merged.T, tol=1e-10), x.astype(float) @ x) < max(tol, 1e-10)


def test_factors_that_one_tile_cannot_hold_merge_to_dense_values():
    block, zero = np.outer(*normal(2, TILE)), np.zeros((TILE, TILE))
    a, b = (mp.asarray(np.hstack(x), TILE, tol=TOL) for x in ([block, zero], [zero, block]))
    apart = a * 1e300 + b * 1e-300
    assert ranks(apart).tolist() == [[1, 1]]
    np.testing.assert_array_equal(apart.rechunk(-1).compute(), apart.compute())
    assert ranks((a + b).rechunk(-1)) == 2
    hollow = known_symmetric(np.block([[zero, block], [block.T, zero]]), TOL)
    assert hollow._matrix.table.structure == "symmetric"
    assert ranks(hollow.rechunk(-1)) == -1


def patchwork(rng, tol, dtype, symmetric):
    """3 × 3 tiles that are zero, dense or of low rank, and of very different sizes."""

    def tile():
        rank = rng.choice([0, 1, 3, 12, 30, TILE])
        u, v = rng.standard_normal((2, TILE, rank))
        return u * (rng.choice([1, 0.3]) ** np.arange(rank)) @ v.T * 10.0 ** rng.integers(-6, 1)

    x = np.block([[tile() for _ in range(3)] for _ in range(3)])
    x = (np.triu(x) + np.triu(x, 1).T if symmetric else x).astype(dtype)
    a = known_symmetric(x, tol) if symmetric else mp.asarray(x, TILE, tol=tol)
    return bounded(a) if rng.random() < 0.4 else a


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_random_sums_and_tilings_keep_their_contracts(seed):
    rng = np.random.default_rng(seed)
    tol, symmetric = rng.choice([0.3, 1e-2, 1e-5, 1e-7, 1e-10, 1e-13]), rng.random() < 0.5
    a, b = (patchwork(rng, tol, rng.choice(["f4", "f8", "f8"]), symmetric) for _ in range(2))
    for _ in range(3):
        b = (b.T, b * rng.normal(), a * -0.999, b)[rng.integers(4)].persist()
        x, y = a.compute(), b.compute()
        # Factors in a float32 matrix have more digits than `compute` shows.
        play = 2.0**-23 * any(v.dtype == np.float32 for v in (a, b))
        tiles_of(a := a + b)
        check_sum(a := a.persist(), x, y, tol + play)
        x, cut = a.compute(), slice(None, None, rng.choice([1, -1]))
        a, b = a.rechunk(int(rng.choice([TILE, 50, 96, 128])))[cut, cut], b[cut, cut]
        values = a.compute()
        assert norm(values - x[cut, cut]) <= 4 * np.finfo(a.dtype).eps * norm(x)
        assert a._matrix.table.structure != "symmetric" or (values == values.T).all()
        tiles_of(a)


def test_sums_and_merges_run_on_a_cluster(client):
    with dask.config.set(scheduler="dask.distributed"):
        a, b = stored(0.01), stored(0.03)
        result = (a - 3 * b).rechunk(2 * TILE).persist()
        check_sum(result, a.compute(), -3 * b.compute(), 2 * TOL)
        assert (result.ranks > 0).any()


def test_sums_and_merges_run_on_a_gpu(free_launches):
    with fake_cupy.installed():
        import cupy

        a, b = (mp.asarray(cupy.asarray(kernel(x)), TILE, tol=TOL) for x in (0.01, 0.03))
        result = (a - b).rechunk(2 * TILE)
        check_sum(result, a.compute(), -b.compute(), TOL)
        thin = [tile for tile in tiles_of(result).values() if isinstance(tile, LowRankTile)]
        assert {tile.device for tile in thin} == {"gpu"}
