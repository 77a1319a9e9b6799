"""Compression on a GPU: the factors that the CPU finds, and no tile on the host."""

import importlib
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import cloudpickle
import dask
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp
from dask_gemm_mp.fitting import symmetry
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import seems_low_rank
from dask_gemm_mp.lowrank.recompress import needed_directions
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.matrix import sketch
from dask_gemm_mp.matrix.loading import KernelTiles
from dask_gemm_mp.tile import DenseTile, devices
from dask_gemm_mp.tile.formats import FLOAT64
from support import error, fake_cupy, normal, without_gram_matrices

TILE = 128
SMOOTH = mp.testing.covariance(3 * TILE, "exponential", 0.1).compute()
#: The bytes of one number for each row of each tile, as marks take. A tile has 14 times as many.
VECTOR = 8 * 9 * TILE
#: The bytes of the diagonal and of its products with a few vectors, which a compression sends once.
SKETCH = 8 * 3 * TILE * (1 + sketch.COUNT)


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def gpu():
    with fake_cupy.installed() as device:
        yield device


def on_gpu(x):
    return importlib.import_module("cupy").asarray(x)


@contextmanager
def on_device(device):
    token = devices.current.set(device)
    try:
        yield
    finally:
        devices.current.reset(token)


def assert_no_tile_crosses(gpu, run):
    """The first run may upload the random samples and the tables of formats, which are kept."""

    def without_sketch():
        result = run()
        if SKETCH in gpu.downloads:
            gpu.downloads.remove(SKETCH)
        for copies in gpu.uploads, gpu.downloads:
            copies[:] = without_gram_matrices(copies, TILE)
        return result

    without_sketch()
    assert max(gpu.downloads, default=0) <= VECTOR
    gpu.uploads.clear()
    gpu.downloads.clear()
    result = without_sketch()
    assert max(gpu.uploads, default=0) <= VECTOR
    assert sum(gpu.downloads) < 8 * TILE**2 / 4
    return result


@pytest.mark.parametrize(
    ("values", "tol"),
    [
        (SMOOTH, 1e-3),
        (SMOOTH, 1e-8),
        (SMOOTH[:, ::-1].astype(np.float32), 1e-4),
        (np.asfortranarray(SMOOTH[:300]) * 1e50, 1e-6),
        (np.where(np.arange(3 * TILE)[:, None] % 9, 0, normal(3 * TILE, 3 * TILE)), 1e-10),
    ],
    ids=["loose", "tight", "float32", "columns", "few rows"],
)
def test_a_gpu_finds_the_ranks_of_the_cpu(cupy, values, tol):
    ours, theirs = (mp.asarray(x, TILE, tol=tol) for x in (cupy.asarray(values), values))
    assert (theirs.ranks > 0).any()
    assert abs(ours.ranks - theirs.ranks).max() <= 1
    assert error(found := ours.compute(), values) <= tol
    assert np.array_equal(found, found.T) == np.array_equal(values, values.T)


@pytest.mark.parametrize("values", [SMOOTH, normal(3 * TILE, 3 * TILE)], ids=["smooth", "random"])
def test_no_tile_crosses_during_a_compression(gpu, values):
    x = on_gpu(values)
    gpu.uploads.clear()
    stored = assert_no_tile_crosses(gpu, lambda: mp.asarray(x, TILE, tol=1e-6).persist())
    assert (stored.ranks > 0).any() == (values is SMOOTH)


def test_no_tile_crosses_in_using_factors(gpu):
    rng = np.random.default_rng(0)
    counts = (20, 10, 10, 10)
    rows = rng.uniform(-0.1, 0.1, (50, 2 * TILE))
    weights = 0.8 ** np.arange(50)
    # These two directions cancel, so the norm takes a QR.
    pair = np.stack([rows[0], rows[0] + 1e-4 * rows[1]])
    scales = rng.random(TILE)

    def use(rows, pair):
        tile = LowRankTile.of(rows, weights, TILE, counts).T
        cancelled = LowRankTile.of(pair, np.array([1.0, -1.0]), TILE, (2, 0, 0, 0))
        return tile, tile.scaled(scales, 3 * scales), tile.log2_norm(), cancelled.log2_norm()

    given = on_gpu(rows), on_gpu(pair)
    ours = assert_no_tile_crosses(gpu, lambda: use(*given))
    theirs = use(rows, pair)
    assert ours[0].data.get().tobytes() == theirs[0].data.tobytes()
    assert error(ours[1].values().get(), theirs[1].values()) < 1e-14
    assert ours[2:] == pytest.approx(theirs[2:])


def test_a_thin_product_is_compressed_where_it_lies(cupy):
    x = normal(10, TILE).repeat(3, 0)
    y = normal(30, 100, seed=1)
    with on_device("gpu"):
        rows, weights = needed_directions(Implicit((TILE, 100), [(on_gpu(x), on_gpu(y))]), 1e-9)
    _, on_host = needed_directions(Implicit((TILE, 100), [(x, y)]), 1e-9)
    assert len(weights) == 10
    np.testing.assert_allclose(weights, on_host)
    assert error(LowRankTile.of(rows, weights, TILE, (10, 0, 0, 0)).values().get(), x.T @ y) < 1e-13


def test_guesses_and_digests_are_those_of_the_cpu(cupy):
    far = SMOOTH[:TILE, -TILE:]
    with on_device("gpu"):
        assert seems_low_rank(Implicit.of(DenseTile.of(cupy.asarray(far))), 1e-6)
        assert not seems_low_rank(Implicit.of(DenseTile.of(cupy.asarray(normal(TILE, TILE)))), 1e-6)
    mirror = symmetry.hash_tile(DenseTile.of(cupy.asarray(far.T.copy())), (2, 0))
    assert (
        mirror
        == symmetry.hash_tile(DenseTile.of(far), (0, 2))
        != symmetry.hash_tile(DenseTile.of(far), (2, 0))
    )


def exponential(a, b):
    """A kernel that only takes CuPy arrays."""
    cupy = importlib.import_module("cupy")
    return cupy.exp(-10 * cupy.sqrt(((a[:, None] - b) ** 2).sum(2)))


def on_host(a, b):
    return np.exp(-10 * cdist(a, b))


POINTS = np.random.default_rng(0).random((3 * TILE, 2))
ORDERED = POINTS[mp.spatial_order(POINTS)]


@pytest.mark.parametrize("tol", [None, 1e-6])
@pytest.mark.parametrize("kernel", [exponential, on_host])
def test_cupy_points_go_to_a_kernel_where_it_takes_them(cupy, kernel, tol):
    x = cupy.asarray(POINTS)
    x = x[cupy.asarray(mp.spatial_order(x))]
    exact = on_host(ORDERED, ORDERED)
    k = mp.from_kernel(kernel, x, chunks=TILE, nugget=0.1, tol=tol).persist()
    devices = {block.device for block in dict(k.expr.hlg).values()} - {None}
    assert devices == {"gpu" if kernel is exponential else "cpu"}
    values = k.compute()
    assert error(values, exact + 0.1 * np.eye(len(x))) <= (tol or 1e-15)
    np.testing.assert_array_equal(values, values.T)
    assert error(mp.from_kernel(kernel, ORDERED[:50], x, tol=tol), exact[:50]) <= (tol or 1e-15)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_no_tile_of_a_cupy_kernel_crosses(gpu, tol):
    x = on_gpu(ORDERED)

    def run():
        k = mp.from_kernel(exponential, x, chunks=TILE, nugget=0.1, tol=tol).persist()
        gpu.downloads.remove(x.nbytes)  # The points wait on the host.
        return k

    assert (assert_no_tile_crosses(gpu, run).ranks > 0).any() == bool(tol)


def test_a_worker_without_a_gpu_gives_the_kernel_numpy_points(gpu, monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.tile.devices.gpu_available", lambda: False)
    points = {(0, 5): ORDERED[:5]}
    tiles = KernelTiles(on_host, points, points, None, FLOAT64, "gpu")
    np.testing.assert_array_equal(tiles(slice(0, 5), slice(0, 5)), on_host(*[ORDERED[:5]] * 2))


def test_a_graph_holds_no_cupy_points(gpu):
    k = mp.from_kernel(exponential, on_gpu(ORDERED), chunks=TILE)
    assert b"fake_cupy" not in cloudpickle.dumps(dict(k.dask))
    assert b"fake_cupy" in cloudpickle.dumps(on_gpu(ORDERED))


@pytest.mark.skipif(find_spec("cupy") is None, reason="needs cupy, but no GPU")
def test_the_real_cupy_has_the_decompositions():
    script = """
import cupy
from support.fake_cupy.decompositions import LINALG
from support.real_packages import check_signature
for name, func in LINALG.items():
    check_signature(func, getattr(cupy.linalg, name))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
