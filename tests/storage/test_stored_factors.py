"""Factored tiles in stores, in .npy files, and on a worker's disk."""

import json
import shutil
from pathlib import Path

import dask
import distributed
import ml_dtypes
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp
from dask_gemm_mp.cli.describe import describe_file
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import Block
from support import error

FIXTURE = Path(__file__).parents[1] / "data" / "version2.zarr"


def kernel(tol=1e-9):
    x, y = np.linspace(0, 1, 320), np.linspace(0, 1, 290)
    return mp.asarray(1 / (1e-2 + np.abs(x[:, None] - y)), chunks=(96, 80), tol=tol)


def bits(array):
    def of(tile):
        common = tile.format.name, tile.exponent, tile.shape, tile.data.tobytes()
        if isinstance(tile, LowRankTile):
            return *common, tile.weights.tobytes(), tile.counts, tile.sides, tile.transposed
        return common

    blocks = dask.get(dict(array.expr.hlg), array.expr.output_keys)
    blocks = [block.T if array._matrix.transposed else block for block in blocks]
    return {index: of(tile) for block in blocks for index, tile in block.tiles.items()}


def version(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["dask_gemm_mp"]["version"]


VIEWS = {
    "whole": lambda K: K,
    "transposed": lambda K: K.T,
    "slice": lambda K: K.T[5:200:3, 95:],
    "scaled": lambda K: K * -3e100,
    "cut": lambda K: K.rechunk((48, 40)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_factors_survive_bit_for_bit(tmp_path, view):
    K = kernel()
    A = view(K)
    assert A._matrix.table.factors.any((0, 1)).all()
    mp.save(tmp_path / "a", A)
    mp.save(tmp_path / "k", K)
    for B in (mp.load(tmp_path / "a"), view(mp.load(tmp_path / "k"))):
        assert bits(B) == bits(A)
        assert_array_equal(B._matrix.table.factors, A._matrix.table.factors)
        assert (B.nbytes, B.precision, B.dtype) == (A.nbytes, A.precision, A.dtype)
        assert B.compute().tobytes() == A.compute().tobytes()
        assert B._matrix.has_recipe


def test_a_store_without_int8_is_written_as_version_2(tmp_path):
    K, path = kernel(), tmp_path / "a"
    mp.save(path, K)
    assert version(path) == 2
    assert K.nbytes < sum(f.stat().st_size for f in path.rglob("c.*")) < 1.01 * K.nbytes
    mp.save(path, mp.load(path, precision="float64"), overwrite=True)
    assert version(path) == 2
    assert not list(path.glob("*/factors"))
    assert (mp.load(path).ranks == -1).all()
    assert_array_equal(mp.load(path).compute(), K.compute())


def test_loading_with_a_tol_lowers_the_ranks(tmp_path):
    K = kernel()
    mp.save(tmp_path / "a", K)
    A = mp.load(tmp_path / "a", tol=1e-4)
    assert 0 < A.ranks[0, -1] < K.ranks[0, -1]
    assert error(A.compute(), K.compute()) < 1e-4


def test_npy_gets_the_values(tmp_path):
    K = kernel().T
    mp.save(tmp_path / "a.npy", K)
    assert_array_equal(np.load(tmp_path / "a.npy"), K.compute())


def test_version_2_store_has_its_exact_values():
    A = mp.load(FIXTURE)
    u = np.array([[1, 0.5], [0.5, -1], [0.25, 1], [-1, 0.5]])
    v = np.array([[1, 0, -0.5], [0, 1, 0.25], [-1, 0.5, 0], [0.5, 0.25, 1]])
    upper = u.T * [4, 2.0**-5, 2.0**-13, 2.0**-21] @ v
    lower = v[1:3].T * [-0.75, 0.125] @ u[1:3] * 2.0**-200
    corner = np.array([[0.1, 2], [3, 4]])
    assert_array_equal(A.compute(), np.block([[corner, upper], [lower, np.zeros((3, 3))]]))
    assert A.ranks.tolist() == [[-1, 4], [2, -1]]
    assert A.precision == mp.PrecisionMap([list("DD"), list("HZ")])
    assert (A.nbytes, A._matrix.table.tol) == (32 + (15 * 5 + 32) + (4 * 5 + 16), 1e-7)


def test_a_version_2_store_of_the_first_release_opens_whole():
    path, x = FIXTURE.with_name("released2.zarr"), np.arange(160.0)
    assert "variable_length_bytes" in next(path.glob("*/factors/zarr.json")).read_text()
    A = mp.load(path)
    assert error(A.compute().T, 1 / (200 + x[:, None] + 2 * x[:128])) < 1e-9
    assert (A.chunks, A._matrix.table.tol) == (((128,), (96, 64)), 1e-9)
    assert (A.ranks > 0).all()


@pytest.mark.filterwarnings("ignore:The data type")
def test_factors_are_laid_out_as_documented(tmp_path):
    mp.save(tmp_path / "a", mp.load(FIXTURE))
    root = zarr.open_group(tmp_path / "a", mode="r")
    generation = root[root.attrs["dask_gemm_mp"]["generation"]]
    parts = [
        np.array([0.5, 2.0**-8, 2.0**-16, 2.0**-24], "<f8"),
        np.array([1, 0.5, 1, 0, -0.5], "<f8"),
        np.array([0.5, -1, 0, 1, 0.25], "<f4"),
        (np.array([0.25, 1, -1, 0.5, 0]) * 2**14).astype("<f2"),
        (np.array([-1, 0.5, 0.5, 0.25, 1]) * 2**8).astype(ml_dtypes.float8_e4m3fn),
    ]
    assert generation["factors"][0, 1][0, 0] == b"".join(x.tobytes() for x in parts)
    # This is the name in Zarr's registry of extensions.
    document = next(tmp_path.glob("a/*/factors/zarr.json"))
    assert json.loads(document.read_text())["data_type"] == "bytes"
    [committed] = FIXTURE.glob("g-*/zarr.json")
    manifest = json.loads(committed.read_text())["attributes"]["dask_gemm_mp"]
    assert generation.attrs["dask_gemm_mp"] == manifest


@pytest.mark.parametrize(
    ("damage", "message", "listed"),
    [
        (lambda f: f.unlink(), "is missing", True),
        (
            lambda f: f.write_bytes(f.read_bytes()[:-1]),
            "is damaged: it has 114 bytes, not 115",
            True,
        ),
        (lambda f: f.write_bytes(f.read_bytes().replace(b"\x3f", b"\x3e", 1)), ".*checksum", False),
    ],
)
def test_damaged_factors_are_named(tmp_path, damage, message, listed):
    path = shutil.copytree(FIXTURE, tmp_path / "a")
    damage(*path.glob("*/factors/c.0.1.0.0"))
    expected = rf"tile \(0, 1\) {message}.*factors/c.0.1.0.0"
    with pytest.raises(ValueError, match=expected):
        mp.load(path).compute()
    if listed:
        with pytest.raises(ValueError, match=expected):
            describe_file(str(path))


def test_info_shows_ranks():
    rows = describe_file(str(FIXTURE))
    assert ("factors", "2 of 4 tiles, rank 2 to 4, mean 3.0") in rows
    assert dict(rows)["bytes"].startswith("175 B")
    assert rows[-2:] == [("map", "D 4"), ("", "2 Z")]


def spill(dask_worker):
    """Spill every block, and count the factored tiles that come back from disk."""
    data = dask_worker.data
    for key in [key for key, x in data.fast.d.items() if isinstance(x, Block)]:
        data.fast.evict(key)
    return sum(len(x.factored) for x in data.slow.values() if isinstance(x, Block))


def test_workers_save_load_and_spill_factors(client, tmp_path):
    K = kernel()
    values = K.compute()
    mp.save(tmp_path / "a", K.T)
    A = mp.load(tmp_path / "a")
    assert error(mp.gemm(A, K, tol=1e-7).compute(), values.T @ values) < 1e-7
    A = A.persist()
    distributed.wait(A)
    assert sum(client.run(spill).values()) >= 2 * (K.ranks > 0).sum() > 0
    assert_array_equal(A.compute(), values.T)
    assert_array_equal(K.compute(), values)
