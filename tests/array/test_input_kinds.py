"""Integers, tables, sparse matrices, arrays on disk, and the limits on tiles."""

import pickle
import tracemalloc
from contextlib import contextmanager

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
import zarr
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp
from support import error, normal


@contextmanager
def allocating_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


def test_small_integers_give_exact_results(tmp_path):
    g = np.full((3, 1), 30001, "i2")
    np.save(tmp_path / "g.npy", g)
    made = mp.from_function(lambda r, c: g[r, c], g.shape, dtype="i2")
    for x in (g, da.from_array(g), scipy.sparse.csr_array(g), made, mp.load(tmp_path / "g.npy")):
        assert mp.gemm(x.T, x).compute().item() == 2700180003
        held = mp.asarray(x)
        assert_array_equal((held * g + 30001 * held).compute(), np.full((3, 1), 2 * 30001**2))
    ones = np.ones(2**24 + 1, "i1")
    assert mp.gemm(ones, ones).compute().item() == 2**24 + 1
    assert mp.asarray(g, precision="S").dtype == mp.gemm(g.T, g, precision="S").dtype == np.float32


def test_integers_are_not_rounded_to_a_declared_float32():
    with pytest.raises(TypeError, match="would be rounded"):
        mp.from_function(lambda r, c: np.array([[2**24 + 1]]), (1, 1), dtype="f4").compute()


def test_nullable_and_mixed_columns():
    table = pd.DataFrame({"a": pd.array([0.1, None], "Float64"), "b": pd.array([1, 2], "Int8")})
    assert_array_equal(mp.asarray(table.assign(c=True)).compute(), [[0.1, 1, 1], [np.nan, 2, 1]])
    with pytest.raises(ValueError, match=r"past 2\*\*53"):
        mp.asarray(pd.DataFrame({"a": [0.5], "b": [2**53 + 1]}))


@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_pydata_sparse(fill):
    x = np.where(np.tri(5), normal(5, 5), fill)
    coo = sparse.COO(
        np.argwhere(np.tri(5)).T,
        x[np.tri(5) > 0],
        (5, 5),
        fill_value=fill,
        sorted=True,
        has_duplicates=False,
    )
    assert_array_equal(mp.asarray(coo).compute(), x)


def test_sparse_tiles_with_no_entry_are_zero():
    x = scipy.sparse.coo_array(([1.0, 2.0, 0.1], ([0, 0, 4], [3, 3, 0])), (5, 5))
    dense, chunks = x.toarray(), ((3, 0, 2), (3, 2))
    held, named, small = (
        mp.asarray(x, chunks, **o) for o in ({}, {"precision": "D"}, {"tol": 1e-20})
    )
    b = normal(5, 5).astype("f4")
    assert error(mp.gemm(mp.asarray(b, 2), b, x), b.astype(float) @ b + dense) < 1e-14
    x.data[:] = 7
    assert held.precision == mp.PrecisionMap([["Z", "D"], ["Z", "Z"], ["D", "Z"]])
    assert named.precision.shares == {"float64": 1}
    for lazy in (held, named, small):
        assert_array_equal(lazy.compute(), dense, strict=True)
    assert error(held @ held.T + held, dense @ dense.T + dense) < 1e-14


def test_a_sparse_matrix_costs_what_its_entries_do():
    n = 10**9
    with allocating_under(2**22):
        huge = mp.asarray(scipy.sparse.coo_array(([3.0], ([1], [2])), (n, n)), ((4, n - 4),) * 2)
        assert len(pickle.dumps(dict(huge.dask))) < 10_000
    assert huge.nbytes == 128
    assert huge[:4, :4].compute()[1, 2] == 3


def test_a_dask_array_is_taken_as_it_was_at_the_call():
    a = da.ones((8, 8), chunks=4)
    held = mp.asarray(a)
    a[0, 0] = 5
    assert_array_equal(mp.gemm(held, held, grid=(2, 2)).compute(), np.full((8, 8), 8))


@pytest.mark.parametrize("tol", [None, 1e-12])
def test_a_dask_array_of_an_h5py_dataset_on_a_cluster(tol, tmp_path, client):
    x = normal(4, 4)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = x
    with h5py.File(tmp_path / "x.h5") as file:
        lazy = da.from_array(file["x"], chunks=2)
        assert error(lazy.mp_matmul(lazy, tol=tol).compute(), x @ x) < 1e-12


@pytest.mark.parametrize("kind", ["zarr", "h5py", "memmap"])
def test_arrays_on_disk_are_read_by_tile_and_notice_writes(kind, tmp_path, client):
    x, path = normal(1000, 600), tmp_path / "x"
    if kind == "zarr":
        source = zarr.create_array(path, data=x, chunks=(300, 300))
    elif kind == "memmap":
        source = np.lib.format.open_memmap(path, "w+", float, (601, 1000))[:0:-1].T
        source[:] = x
    else:
        with h5py.File(path, "w") as file:
            file["x"] = x
        source = h5py.File(path)["x"]
    with allocating_under(x.nbytes / 4):
        held = mp.asarray(source, 400)
    if kind == "h5py":
        source.file.close()
    assert_array_equal(held.compute(), x)
    if kind == "h5py":
        with h5py.File(path, "r+") as file:
            file["x"][:300, :300] = 0
    else:
        source[:300, :300] = 0
    with pytest.raises(ValueError, match="changed on disk"):
        held.T[:9].compute()


@pytest.mark.parametrize(
    "make",
    [
        lambda: mp.standard_normal((5000, 5000), 1),
        lambda: mp.standard_normal((5000, 5000), "8B"),
        lambda: mp.standard_normal((2**70, 2)),
        lambda: mp.standard_normal((2**40, 0), {0: 1}),
        lambda: mp.asarray(np.broadcast_to(1.0, (5000, 5000)), (1, 1.0)),
        lambda: mp.asarray(da.ones((5000, 5000), chunks=1)),
        lambda: mp.gemm(da.ones((5000, 2), chunks=1), da.ones((2, 5000), chunks=1)),
        lambda: mp.eye(5000, 1),
        lambda: mp.eye(5000).rechunk(1),
        lambda: mp.eye(3000, (1, -1)) + mp.eye(3000, (-1, 1)),
    ],
)
def test_too_many_tiles_are_refused_before_they_are_made(make):
    with allocating_under(2**23), pytest.raises(ValueError, match="chunks"):
        make()


def test_rechunking_rows_to_columns_makes_no_map_of_both():
    rows = mp.standard_normal((6000, 6000), (1, -1))
    with allocating_under(6000**2 / 2):
        assert rows.rechunk((-1, 1)).T.rechunk((-1, 1)).numblocks == (1, 6000)


@pytest.mark.parametrize("gather", [mp.MixedArray.compute, np.asarray, dask.compute])
def test_a_matrix_that_the_client_cannot_hold_is_refused_at_once(gather, no_compute):
    x = mp.standard_normal((2**22, 2**22), chunks=2**20)
    with pytest.raises(MemoryError, match=r"128.00 TiB.*persist\(\).*mp.save\(\)"):
        gather(x)
