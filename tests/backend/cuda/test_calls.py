"""Products on a GPU take few launches, whether their tiles are batched or gathered."""

import importlib
from contextlib import nullcontext

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu, cuda
from dask_gemm_mp.backend.methods.dense import multiply
from dask_gemm_mp.backend.sums import Finish, OutputBuffers
from dask_gemm_mp.product.finish import finish, partial_sum
from dask_gemm_mp.tile import Block, Region, devices
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, FLOATS
from support import ALL_SIX, error, fake_cupy, normal
from support.blocks import block_of, dense, host, span


@pytest.fixture
def gpu(request):
    """The double's record of launches and transfers."""
    with fake_cupy.installed(getattr(request, "param", "h100")) as device:
        yield device


@pytest.fixture(params=["h100", "mi250", pytest.param("real", marks=pytest.mark.gpu)])
def _on_gpu(request):
    """The surroundings of a task on a GPU."""
    with nullcontext() if request.param == "real" else fake_cupy.installed(request.param):
        previous = devices.current.set("gpu")
        yield
        devices.current.reset(previous)


def counted_product(gpu, tile=8, side=16, with_c=False, **options):
    """A product of 50D:50S matrices: its error, GEMM calls, other launches, uploads and downloads.

    With 16 tiles a side, it has the blocks and steps of n=16,384 in tiles of 1024.
    """
    cupy = importlib.import_module("cupy")
    size = side * tile
    with dask.config.set({"scheduler": "sync", "gemm-mp.block-side": 4 * tile}):
        matrices = [
            mp.asarray(cupy.asarray(normal(size, size, seed=n)), tile, "50D:50S", seed=n).persist()
            for n in range(3 if with_c else 2)
        ]
        a, b, *c = (matrix.compute() for matrix in matrices)
        gpu.kernels = 0
        gpu.uploads = []
        gpu.downloads = []
        result = mp.gemm(*matrices, **options).persist()
        counts = len(gpu.products), gpu.kernels, gpu.uploads.copy(), gpu.downloads.copy()
        return error(result.compute(), a @ b + sum(c)), *counts


@pytest.mark.parametrize(
    ("gpu", "batched"), [("h100", True), ("h100", False), ("mi250", True)], indirect=["gpu"]
)
@pytest.mark.parametrize("options", [{}, {"with_c": True}, {"precision": "50D:50S"}], ids=str)
def test_the_papers_mix_takes_few_calls(gpu, monkeypatch, options, batched):
    if not batched:
        monkeypatch.setattr(cuda.blas, "can_batch", lambda fmt: False)
    found, calls, launches, _, downloads = counted_product(gpu, **options)
    assert found < 1e-6
    assert set(gpu.products) == {"float64", "float32"}
    assert calls <= (32 if batched else 64)
    assert launches <= (5 if batched else 100)
    assert downloads == []


@pytest.mark.parametrize("tol", [1e-3, 1e-8])
def test_a_checked_product_takes_few_calls(gpu, tol):
    found, calls, launches, *_ = counted_product(gpu, tol=tol)
    assert found <= tol
    assert ("float16" in gpu.products) == (tol >= 1e-3)
    assert calls <= 64
    assert launches <= 40


@pytest.mark.parametrize("options", [{}, {"precision": ALL_SIX}, {"tol": 5e-3}], ids=str)
def test_no_tile_crosses_to_or_from_the_host(gpu, options):
    *_, uploads, downloads = counted_product(gpu, 256, 2, with_c=True, **options)
    if "tol" in options:  # The probe vectors cross, and have a quarter of a float32 tile's bytes.
        assert max(uploads + downloads) <= 512 * 16 * 8
    else:
        assert sum(uploads + downloads) < 256**2 / 8


ROWS = span(8, 8, 8, 1)
INNER = span(16, 8, 8, 8, 3)
COLS = span(8, 8, 8, 8, 5)


@pytest.mark.usefixtures("_on_gpu")
@pytest.mark.parametrize("fmt", [FLOAT64, FLOAT32, FLOAT16], ids=repr)
@pytest.mark.parametrize("formats", [[FLOAT64], [FLOAT32], [FLOAT64, FLOAT32, FLOAT32]], ids=repr)
@pytest.mark.parametrize("varies", [(4, 5, 5), (4, 1, 5), (1, 5, 1)], ids=str)
@pytest.mark.parametrize("way", ["own", "transposed", "gathered"])
def test_scattered_products_of_ragged_tiles(fmt, formats, varies, way, monkeypatch):
    # Small integers, so that the answer is exact in every format.
    x = np.rint(2 * normal(25, 43))
    y = np.rint(2 * normal(43, 37, seed=1))
    a = block_of(x, ROWS, INNER, FLOATS[:4])
    b = block_of(y, INNER, COLS, [FLOAT32])
    if way == "transposed":
        a, b = (Block.collect(block.T.region, block.T.tiles).T for block in (a, b))
    mask = np.broadcast_to(np.random.default_rng(2).random(varies) < 0.6, (4, 5, 5))
    codes = np.resize(np.uint8([f.code for f in formats]), (4, 5))
    gathered = []

    def gemm(left, right, *rest):
        gathered.append(left.shape[0] * right.size)
        cuda.blas.gemm(left, right, *rest)

    if way == "gathered":
        monkeypatch.setattr(cuda.blas, "can_batch", lambda fmt: False)
        monkeypatch.setattr(cuda, "gemm", gemm)
    sums = cuda.new_sums(OutputBuffers(Region(ROWS, COLS), codes), "sums", False)
    for _ in range(2):
        multiply((a, b, mask), fmt, sums)
    entries = mask.repeat(ROWS.sizes, 0).repeat(INNER.sizes, 1).repeat(COLS.sizes, 2)
    wanted = 2 * np.einsum("ilj,il,lj->ij", entries, x, y)
    np.testing.assert_array_equal(dense(partial_sum([sums], None)), wanted)
    assert sum(gathered) == (2 * entries.sum() if way == "gathered" else 0)


@pytest.mark.usefixtures("_on_gpu")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-41, 1e30])
def test_finishing_has_the_bits_of_the_cpu(dtype, symmetric, scale):
    tiles = span(5, 3, 4, 2)
    codes = np.uint8([f.code for f in FLOATS])[np.add.outer(range(4), range(4)) % 6]
    spec = Finish(Region(tiles, tiles), codes, np.dtype(dtype), 0.7, -1.3, symmetric)

    def finished():
        partial = block_of(normal(14, 14) * scale, tiles, tiles, [FLOAT64])
        c = block_of(normal(14, 14, seed=1) * scale, tiles, tiles, FLOATS[1:])
        made = finish(spec, [partial, partial], [c]).tiles
        return {k: (t.format, t.exponent, host(t.data).tobytes()) for k, t in made.items()}

    found = finished()
    devices.current.set("cpu")
    assert found == finished()


@pytest.mark.usefixtures("_on_gpu")
def test_the_probes_of_a_step_are_those_of_the_cpu():
    mask = np.random.default_rng(0).random((4, 5, 5)) < 0.5
    omega = normal(37, 16)
    mask[1], mask[:, 2] = False, False
    a = block_of(normal(25, 43) * 1e200, ROWS, INNER, FLOATS)
    b = block_of(normal(43, 37, seed=1) * 1e150, INNER, COLS, FLOATS[::-1])
    found = host(cuda.probe_products((a, b, mask), devices.move(omega), (660, 500)))
    devices.current.set("cpu")
    wanted = cpu.probe_products((a.on("cpu"), b.on("cpu"), mask), omega, (660, 500))
    assert error(found, wanted) < 1e-14
