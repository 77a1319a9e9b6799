"""Fitting and compressing matrices: bounds for tables, and what repays compression."""

from dataclasses import replace

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend.probes import storage_errors
from dask_gemm_mp.fitting import driver as fitting
from dask_gemm_mp.fitting import product_operands, symmetry
from dask_gemm_mp.lowrank.tile import decode, encode
from dask_gemm_mp.matrix.loading import is_symmetric
from dask_gemm_mp.tile import Block, DenseTile, bits
from dask_gemm_mp.tile.factored import FACTOR_FORMATS, LIFTS
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from dask_gemm_mp.tile.table import TileTable
from support import error, normal

N = 384
TILE = 96
POINTS = np.linspace(0, 1, N)
NEAR = np.exp(-np.abs(POINTS[:, None] - POINTS) * 60)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="sync", num_workers=1):
        yield


@pytest.fixture(params=["general", "symmetric"])
def bounded(request):
    """Zero, factored and dense tiles, under a table that says that all are float64."""
    k = -mp.asarray(NEAR, TILE, tol=1e-10)
    assert {-1, 1} <= set(k.ranks.flat)
    assert not k._matrix.table.codes.all()
    codes = np.full((4, 4), FLOAT64.code, np.uint8)
    table = TileTable(k.chunks, codes, structure=request.param, exact=False)
    return replace(k._matrix, table=table), k.compute()


def check(matrix, values, tol):
    """The table is exact, and the values are within `tol`."""
    table = matrix.table
    array = mp.MixedArray(matrix)
    assert table.exact
    assert error(array, values) <= tol
    blocks = [x for x in dict(array.persist().expr.hlg).values() if isinstance(x, Block)]
    ranks = {k: getattr(x, "rank", -1) for block in blocks for k, x in block.tiles.items()}
    assert ranks == {k: table.ranks[k] for k in map(tuple, np.argwhere(table.codes).tolist())}
    return table


def test_formats_for_a_bound_give_dense_tiles(bounded):
    matrix, values = bounded
    check(fitting.in_formats(matrix, TileTable(matrix.chunks, matrix.table.codes)), values, 1e-15)


def test_a_bound_is_fitted_and_compressed(bounded):
    matrix, values = bounded
    with np.errstate(divide="ignore"):
        norms = np.log2(np.linalg.norm(values.reshape(4, TILE, 4, TILE), axis=(1, 3)))
    fitted = fitting.fit_to_tol(matrix, 1e-9)
    [compressed] = product_operands.compress_operands([(matrix, norms)], 1e-9)
    for found in (fitted, compressed):
        table = check(found, values, 1e-9)
        assert (table.ranks[0, 1], table.codes[0, 3]) == (1, 0)


def test_a_bound_is_mirrored(bounded):
    matrix, values = bounded
    assert error(mp.MixedArray(fitting.mirrored(matrix, matrix.table)), values) < 1e-15


@pytest.mark.parametrize(("rate", "repays"), [(1, True), (2000, False)])
def test_operands_are_not_compressed_if_most_products_are_skipped(monkeypatch, rate, repays):
    monkeypatch.setattr(product_operands, "_LEAST_SIDE_TO_COMPRESS", 600)
    monkeypatch.setattr(product_operands, "_LEAST_VOLUME_TO_COMPRESS", 600**3)
    points = np.linspace(0, 1, 1024)
    x = np.exp(-rate * np.abs(points[:, None] - points))
    a = mp.asarray(x, 128)
    b = mp.asarray(x * (1 + points), 128)
    assert len(product_operands.find_compressible([a._matrix, b._matrix], 1e-11)) == 2
    with mp.profile() as profile:
        mp.plan(a, b, tol=1e-10)
    assert (profile.conversion_time > 0) == repays


@pytest.mark.parametrize("fmt", FACTOR_FORMATS[1:], ids=lambda fmt: fmt.name)
def test_the_measured_rounding_of_directions_is_that_of_storing_them(fmt):
    ties = np.arange(-(2**12), 2**12 + 1) / 2**12
    rows = np.stack([ties, np.tanh(normal(1, len(ties))[0])])
    rows = np.concatenate([rows * 2.0**-power for power in range(0, 44, 3)])
    stored = np.empty_like(rows)
    decode(encode(rows, fmt), fmt, stored)
    np.testing.assert_array_equal(bits.rounded(rows.astype(FLOAT32.dtype), fmt, LIFTS[fmt]), stored)


@pytest.mark.parametrize("values", [NEAR, np.round(4 * NEAR)], ids=["smooth", "integers"])
def test_only_formats_beyond_the_whole_budget_go_unmeasured(values):
    [block] = dict(mp.asarray(values, -1).persist().expr.hlg).values()
    every, some = (storage_errors(block, values.dtype, most)[0, 0] for most in (np.inf, -15))
    skipped = some[:, 0] == np.inf
    np.testing.assert_array_equal(some[~skipped], every[~skipped])
    assert (every[skipped, 0] > -15).all()
    assert np.isfinite(every[skipped, 0]).sum() == (4 if values is NEAR else 0)


def test_any_one_entry_breaks_symmetry():
    assert is_symmetric(NEAR[:70, :70])
    for index in zip(*np.nonzero(1 - np.eye(70)), strict=True):
        x = NEAR[:70, :70].copy()
        x[index] = 2
        assert not is_symmetric(x)


@pytest.mark.parametrize("order", ["C", "F"])
def test_hashes_find_just_the_tiles_that_are_transposes(order):
    upper = normal(5, 7)
    changed = upper.T.copy()
    changed[3, 2] = np.nextafter(changed[3, 2], np.inf)
    tiles = {(0, 1): upper, (1, 0): upper.T.copy(order), (0, 2): upper, (2, 0): changed}
    hashes = {index: symmetry.hash_tile(DenseTile.of(x), index) for index, x in tiles.items()}
    equal = symmetry.find_equal_mirrors(hashes, (3, 3))
    assert np.argwhere(equal).tolist() == [[0, 1], [1, 0]]
