"""The compiled loops and the strips of `DenseTile.apply`, against the plain float64 product."""

import functools
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest

from dask_gemm_mp.lowrank import tile as low_rank
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import DenseTile, compiled, scaling
from dask_gemm_mp.tile.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOATS

NARROW = FLOATS[1:]


def tile_of(shape, fmt, scale=1.0):
    return scaling.convert(
        DenseTile.of(scale * np.random.default_rng(0).standard_normal(shape)), fmt
    )


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16, E4M3, E5M2], ids=str)
@pytest.mark.arm
def test_every_bit_pattern_is_read_exactly(fmt):
    patterns = np.arange(256**fmt.itemsize).astype(fmt.carrier)
    with np.errstate(invalid="ignore"):
        values = patterns.view(fmt.dtype).astype(np.float64) * 2.0**-7
        finite = np.isfinite(values)
        for data in (patterns[finite, None], patterns[finite][None].T):
            got = compiled.multiply(data, fmt, -7, np.ones((1, 1)))
            np.testing.assert_array_equal(got[:, 0], values[finite])
        got = DenseTile(patterns[:, None], fmt, -7).apply(np.ones((1, 1)), bulk=True)
    np.testing.assert_array_equal(got[:, 0], values)


@pytest.mark.arm
def test_float32_keeps_its_subnormals_and_specials():
    values = np.array([[1e-45], [-1e-40], [np.inf], [-np.inf], [np.nan], [3e38]], np.float32)
    got = compiled.multiply(values, FLOAT32, 0, np.full((1, 1), 4.0))
    np.testing.assert_array_equal(got, 4 * values.astype(np.float64))


@pytest.mark.parametrize("fmt", NARROW, ids=str)
@pytest.mark.parametrize(("scale", "size"), [(1, 1), (1e200, 1e-300), (1e-200, 1e-90), (1, 1e300)])
@pytest.mark.parametrize("count", [1, 6, 16])
def test_views_and_scales_give_the_product(fmt, scale, size, count):
    whole = tile_of((71, 135), fmt, scale)
    padded = whole.part(slice(1, None), slice(2, 131))
    for tile in (whole, whole.T, padded, padded.T, whole.part(slice(None), slice(None, None, 2))):
        x = size * np.random.default_rng(1).standard_normal((tile.shape[1], count))
        expected = tile.values(exponent=3) @ x
        got = tile.apply(x, 3, bulk=True)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-14 * abs(expected).max())


@pytest.mark.parametrize("fmt", FLOATS, ids=str)
def test_strips_give_the_product(fmt):
    whole = tile_of((701, 530), fmt)
    for tile in (whole, whole.T):
        x = np.random.default_rng(1).standard_normal((tile.shape[1], 16))
        np.testing.assert_allclose(tile.apply(x, 1), tile.values() @ x / 2, rtol=0, atol=1e-12)


@pytest.mark.parametrize("installed", [True, False])
def test_the_loops_are_optional_and_loaded_only_for_large_matrices(installed):
    script = f"""
import sys
if not {installed}:
    sys.modules["numba"] = None
import numpy as np, dask_gemm_mp as mp
for n, loaded in ((200, False), (1100, {installed})):
    k, v = mp.standard_normal((n, n), 550, "float32"), np.cos(np.arange(n))
    assert abs(k.matvec(v) - k.compute().astype(float) @ v).max() < 1e-11
    assert ("dask_gemm_mp.tile.compiled" in sys.modules) == loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("counts", [(2, 5, 6, 9), (0, 0, 0, 22), (22, 0, 0, 0), (0, 1, 21, 0)])
@pytest.mark.parametrize(("power", "size"), [(0, 1), (900, 1e-300), (-200, 1e80), (0, 1e300)])
def test_factors_give_the_product(counts, power, size):
    rng = np.random.default_rng(2)
    whole = LowRankTile.of(rng.uniform(-1, 1, (22, 131)), 0.9 ** np.arange(22), 60, counts, power)
    for tile in (whole, whole.T, whole.part(slice(1, None), slice(2, 50)).T):
        x = size * rng.standard_normal((tile.shape[1], 1))
        expected = tile.values(exponent=3) @ x
        got = tile.apply(x, 3, bulk=True)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-14 * abs(expected).max())
    x[3] = np.nan
    assert np.isnan(tile.apply(x, bulk=True)).all()


@pytest.mark.parametrize("counts", [(2, 3, 4, 5), (0, 0, 6, 1), (0, 7, 0, 2), (0, 0, 0, 3)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_compiled_decoding_gives_the_bits_of_numpys(monkeypatch, counts, dtype):
    rank, rng = sum(counts), np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (rank, 75)) * np.logspace(0, -14, 75)
    tile = LowRankTile.of(rows, np.ones(rank), 40, counts).T
    for count in range(rank + 1):
        found = []
        for loops in (None, low_rank._load_loops()):
            monkeypatch.setattr(low_rank, "_loops_for", lambda _, loops=loops: loops)
            found.append(np.hstack(tile.directions(dtype, count)).tobytes())
        assert found[0] == found[1]
    assert low_rank._load_loops().decode_directions.signatures


@pytest.mark.parametrize("counts", [(2, 3, 4, 5), (0, 0, 40, 40), (0, 7, 0, 2), (0, 0, 0, 0)])
def test_compiled_encoding_gives_the_bits_of_numpys(monkeypatch, counts):
    rows = np.random.default_rng(0).uniform(-1, 1, (sum(counts) + 1, 301))
    rows *= np.logspace(0, -14, 301)
    # These are ties, zeros of either sign, and values that round up to the next power of two.
    rows[:, :7] = 1, -0.0, 0.0, 0.5 + 2.0**-12, 0.5 + 3 * 2.0**-5, 1 - 2.0**-13, -(2.0**-18)
    found = []
    for loops in (None, low_rank._load_loops()):
        monkeypatch.setattr(low_rank, "_loops_for", lambda _, loops=loops: loops)
        found.append(LowRankTile.of(rows, np.ones(len(rows)), 40, counts).data.tobytes())
    assert found[0] == found[1]
    assert low_rank._load_loops().encode_directions.signatures


def _unwritable(folder):
    shutil.rmtree(folder)
    folder.touch()  # Permissions would not stop root.


def _overwrite(pattern, contents, folder):
    for path in folder.rglob(pattern):
        path.write_bytes(contents)


def _swapped(folder):
    first, second = folder.rglob("*.nbc")
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)


@pytest.mark.parametrize(
    ("damage", "heals"),
    [
        (_unwritable, False),
        (shutil.rmtree, True),
        (functools.partial(_overwrite, "*.nbi", b""), True),
        (functools.partial(_overwrite, "*.nbc", b"\x80\x05K"), True),
        (_swapped, True),
    ],
    ids=["unwritable", "removed", "empty index", "cut data", "swapped data"],
)
def test_a_damaged_cache_only_costs_a_compilation(monkeypatch, tmp_path, damage, heals):
    def hits(loop):
        for x in (np.arange(4.0)[::2], np.array([0.0, 2.0])):
            assert loop(x, 2.0, out := np.empty(2))
            assert out.tolist() == [0, 4]
        return loop.stats.cache_hits.total()

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    # Each stands for the same loop in another process.
    first, second, third = (
        compiled.compile_loop(compiled._scale_exactly.py_func) for _ in range(3)
    )
    assert hits(first) == 0
    damage(tmp_path / "cache")
    assert hits(second) == 0
    assert hits(third) == 2 * heals
