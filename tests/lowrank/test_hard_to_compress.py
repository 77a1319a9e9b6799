"""A search for a miss among matrices that fool compressors, in storage and in products."""

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.lowrank import range_finder
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.tile import DenseTile
from support import error, normal

N, TILE = 288, 96
POINTS = np.sort(np.random.default_rng(0).random(N))
GAPS = POINTS[:, None] - POINTS
SMOOTH = 1 / (1 + 30 * GAPS**2)


def spectrum(values):
    u, v = (np.linalg.qr(normal(N, N, seed=seed))[0] for seed in (1, 2))
    return u * values @ v.T


def hidden(size):
    x = SMOOTH.copy()
    x.flat[np.random.default_rng(3).integers(x.size, size=12)] += size
    return x


def few_rows(count):
    return normal(N, N) * (np.arange(N) % TILE < count)[:, None]


HARD = {
    "hidden large entries": hidden(1.0),
    "hidden small entries": hidden(1e-5),
    "noise": SMOOTH + 1e-6 * normal(N, N),
    "slow fall": spectrum(np.arange(1, N + 1) ** -2.0),
    "plateau": spectrum(np.where(np.arange(N) < 5, 1, 1e-7)),
    "oscillating": np.sinc(90 * GAPS),
    "chirp": np.cos(300 * np.outer(POINTS, POINTS)),
    "graded rows": SMOOTH * np.logspace(0, -40, N)[:, None],
    "graded columns": SMOOTH * np.logspace(-9, 9, TILE)[np.arange(N) % TILE],
    "repeated points": np.exp(-np.abs(GAPS))[::12, ::12].repeat(12, 0).repeat(12, 1),
    "constant": np.full((N, N), 0.1),
    "16 rows": few_rows(16),
    "20 rows": few_rows(20),
    "14 columns": few_rows(14).T,
    "skew": GAPS * SMOOTH,
    "nearly symmetric": SMOOTH * (1 + 1e-7 * GAPS),
    "tiles of all scales": SMOOTH * np.kron(2.0 ** (200 * normal(3, 3)), np.ones((TILE, TILE))),
}


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="sync", num_workers=1):
        yield


@pytest.fixture
def compressing(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.fitting.product_operands._LEAST_SIDE_TO_COMPRESS", 0)
    monkeypatch.setattr("dask_gemm_mp.fitting.product_operands._LEAST_VOLUME_TO_COMPRESS", 0)


def check_stored(k, x, tol):
    """`k` is within `tol` of `x`, and its table describes the tiles that it holds."""
    assert error(k, x) <= tol
    table, blocks = k._matrix.table, dict(k.persist().expr.hlg).values()
    assert sum(block.nbytes for block in blocks) == k.nbytes
    for index, tile in (item for block in blocks for item in block.tiles.items()):
        assert getattr(tile, "rank", -1) == table.ranks[index]
        assert tile.log2_norm() <= table.norms[index] + 1e-12
    return k


@pytest.mark.parametrize("kind", HARD)
def test_storage(kind):
    x = HARD[kind]
    stored = [check_stored(mp.asarray(x, TILE, tol=t), x, t) for t in (0.5, 1e-6, 1e-13)]
    assert any((k.ranks >= 0).any() for k in stored)


@pytest.mark.parametrize("kind", HARD)
def test_products_of_factors_and_of_operands_that_gemm_compresses(kind, compressing):
    x, y = HARD[kind], HARD["skew"] + SMOOTH
    a, b = (mp.asarray(v, TILE, tol=1e-10) for v in (x, y))
    dense = mp.asarray(x, TILE), mp.asarray(y, TILE).T
    for left, right, tol in [(a, b, 1e-8), (a, a.T, 1e-3), (*dense, 1e-6)]:
        assert error(mp.gemm(left, right, tol=tol), left.compute() @ right.compute()) <= tol


def find_directions(x, threshold, guess=0):
    total = Implicit.of(DenseTile.of(x))
    total.guess = guess
    return range_finder.find_directions(total, threshold)


def test_slowly_falling_singular_values_are_given_up_early(monkeypatch):
    sampled, times = [], Implicit.times
    monkeypatch.setattr(
        Implicit, "times", lambda *a, **k: (sampled.append(len(a[1])), times(*a, **k))[1]
    )
    x = mp.testing.covariance(512, "exponential", 0.1).compute()
    assert find_directions(x, 1e-9) is None
    assert sum(sampled) < range_finder.largest_rank(*x.shape) / 2


@pytest.mark.parametrize("guess", [0, 1, 40, 1000])
def test_directions_truncate_nearly_as_an_svd_does_down_to_the_smallest(guess):
    x = spectrum(singular := np.pad(np.logspace(0, -13, 60), (0, N - 60)))
    rows, weights = find_directions(x, 1e-12, guess)
    assert len(rows) <= 68
    u, v = rows[:, :N], rows[:, N:]
    for rank in range(52):
        loss = np.linalg.norm(u[:rank].T * weights[:rank] @ v[:rank] - x)
        assert loss == pytest.approx(np.linalg.norm(weights[rank:]), rel=0.01, abs=0)
        assert loss < 1.25 * np.linalg.norm(singular[rank:])
    np.testing.assert_allclose(u @ u.T, np.eye(len(u)), atol=1e-13)
    assert np.linalg.norm(u.T * weights @ v - x) < 2e-12


@pytest.mark.parametrize("threshold", [1e-13, 1e-10, 1e-6])
@pytest.mark.parametrize("count", [13, 20, 24, 32])
def test_a_tile_with_few_rows_gets_an_orthonormal_basis_and_its_rank(count, threshold):
    x = few_rows(count)[:TILE, :TILE]
    rows, weights = find_directions(x, threshold * np.linalg.norm(x))
    u, v = rows[:, :TILE], rows[:, TILE:]
    # The faster QR serves only where its rounding is far below the threshold.
    rounding = max(1e-13, threshold / 100)
    np.testing.assert_allclose(u @ u.T, np.eye(len(u)), atol=rounding)
    assert error(u.T * weights @ v, x) < rounding
    assert mp.asarray(x, TILE, tol=threshold).ranks.tolist() == [[count]]


@pytest.mark.parametrize(
    ("dtype", "power"),
    [(np.float64, p) for p in (-1060, -520, -302, -290, 290, 296, 520, 1023)]
    + [(np.float32, p) for p in (-143, -135, -100, 0, 90, 128)],
)
def test_extreme_scales(dtype, power):
    x = np.ldexp((1 - 2.0**-24) * np.minimum(1.01 * SMOOTH, 1), power).astype(dtype)
    for tol in (1e-2, 3e-3, 1e-4, 2e-7):
        k = check_stored(mp.asarray(x, TILE, tol=tol), x, tol)
    if dtype is np.float64 and abs(power) < 500:
        assert error(mp.gemm(k, k, tol=1e-6), k.compute() @ k.compute()) <= 1e-6


@pytest.mark.parametrize("chunks", [(48, 240), ((1, 47, 0, 49, 191), (200, 3, 85)), (N, 50)])
def test_thin_and_ragged_tiles(chunks, compressing):
    x = HARD["hidden small entries"]
    k = check_stored(mp.asarray(x, chunks, tol=1e-8), x, 1e-8)
    assert (k.ranks >= 0).any()
    for a in (k, mp.asarray(x, chunks)):
        assert error(mp.gemm(a, a, tol=1e-7), a.compute() @ a.compute()) <= 1e-7


def test_a_wide_tile_draws_only_the_samples_that_it_can_use(monkeypatch):
    drawn, omega = [], range_finder._omega
    monkeypatch.setattr(range_finder, "_omega", lambda *a: drawn.append(omega(*a)) or drawn[-1])
    x = normal(50, 3) @ normal(3, 6000)
    assert check_stored(mp.asarray(x, -1, tol=1e-9), x, 1e-9).ranks.tolist() == [[3]]
    assert 0 < max(samples.size for samples in drawn) < x.size


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_inf_stay_where_they_are(bad, compressing):
    x = SMOOTH.copy()
    x[5, 200] = bad
    k, finite = mp.asarray(x, TILE, tol=1e-6), np.isfinite(x)
    np.testing.assert_array_equal(k.compute()[:TILE, -TILE:], x[:TILE, -TILE:])
    assert k.ranks[0, 2] == -1 < k.ranks[2, 0]
    assert error(k.compute()[finite], x[finite]) <= 1e-6
    for a in (k, mp.asarray(x, TILE)):
        product = mp.gemm(a, mp.asarray(SMOOTH, TILE), tol=1e-6).compute()
        assert not np.isfinite(product[5]).any()
        assert error(np.delete(product, 5, 0), np.delete(a.compute(), 5, 0) @ SMOOTH) <= 1e-6


@pytest.mark.parametrize("stored", [None, 1e-12])
@pytest.mark.parametrize("left", [1e-3, 1e-7])
def test_cancellation_and_atol(stored, left, compressing):
    a, b = (mp.asarray(v, TILE, tol=stored) for v in (SMOOTH, HARD["skew"]))
    whole = a.compute() @ b.compute()
    c = whole * (1 + left * normal(N, N))
    assert error(mp.gemm(a, b, c, beta=-1, tol=1e-4), whole - c) <= 1e-4
    atol = 1e-2 * left * np.linalg.norm(whole)
    for options in ({}, {"tol": 1e-9}):
        found = mp.gemm(a, b, c, beta=-1, atol=atol, **options).compute()
        assert np.linalg.norm(found - (whole - c)) <= atol
    # These columns have low rank, and are nearly orthogonal to the rows of `a`.
    null = np.linalg.svd(SMOOTH)[2][-4:].T @ normal(4, N)
    rough = mp.asarray(null + left * SMOOTH, TILE, tol=stored)
    assert error(mp.gemm(a, rough, tol=1e-6), a.compute() @ rough.compute()) <= 1e-6


@pytest.mark.parametrize("tol", [1e-4, 1e-11])
def test_mirrored_tiles_in_different_formats(tol, compressing):
    x = SMOOTH.copy()
    x[:TILE, -TILE:] = normal(TILE, TILE).astype(np.float32)
    x[-TILE:, :TILE] = x[:TILE, -TILE:].T
    a = mp.asarray(x, TILE, [list("DSS"), list("DDS"), list("DDD")])
    x = a.compute()
    check_stored(a.with_precision(tol=tol), x, tol)
    assert error(mp.gemm(a, a, tol=tol), x @ x) <= tol


def test_an_operand_that_is_partly_factors_already(compressing):
    x = np.tile(SMOOTH[::2, ::2], (4, 4))
    corner = np.zeros_like(x)
    corner[:TILE, -TILE:], x[:TILE, -TILE:] = spectrum(1)[:TILE, :30] @ normal(30, TILE), 0
    formats = np.where(np.eye(6, k=5), "Z", "D")
    a = mp.asarray(x, TILE, formats) + mp.asarray(corner, TILE, tol=1e-10)
    assert (a.ranks >= 0).sum() == 1
    exact = a.compute() @ a.compute()
    for tol in (1e-3, 1e-10, 1e-11):
        assert error(mp.gemm(a, a, tol=tol), exact) <= tol


def test_a_smooth_symmetric_matrix_stays_symmetric_on_its_diagonal_tiles():
    values = mp.asarray(SMOOTH, TILE, tol=1e-6).compute()
    np.testing.assert_array_equal(values, values.T)
