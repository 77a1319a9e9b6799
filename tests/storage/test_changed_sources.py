"""A lazy matrix gives the values that its files had at the call, or an error."""

import os
import pickle
import shutil
import tempfile
from dataclasses import replace

import fsspec
import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp
from dask_gemm_mp.array import inputs
from dask_gemm_mp.array.on_disk import OnDisk
from dask_gemm_mp.storage import stamps
from dask_gemm_mp.storage.readers import live_arrays, open_matrix
from support import normal

X = normal(6, 8)


@pytest.fixture(autouse=True)
def _read_small_arrays_by_tile(monkeypatch):
    monkeypatch.setattr(inputs, "_READ_BYTES", 0)


def write(folder, x):
    """Files whose sizes and times do not depend on the values."""
    folder.mkdir()
    np.save(folder / "x.npy", x)
    zarr.create_array(folder / "x.zarr", data=x, chunks=(3, 4), compressors=None)
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = x
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def from_h5py(folder):
    with h5py.File(folder / "x.h5") as file:
        return mp.asarray(file["x"])


OPENERS = {
    "load npy": lambda folder: mp.load(folder / "x.npy"),
    "load HDF5": lambda folder: mp.load(folder / "x.h5"),
    "load Zarr": lambda folder: mp.load(folder / "x.zarr"),
    "memmap": lambda folder: mp.asarray(np.load(folder / "x.npy", "r")),
    "h5py": from_h5py,
    "Zarr": lambda folder: mp.asarray(zarr.open(folder / "x.zarr", mode="r")),
}


@pytest.mark.parametrize("how", ["copy", "rename"])
@pytest.mark.parametrize("opener", OPENERS)
def test_a_file_of_the_same_size_and_time(tmp_path, opener, how):
    write(tmp_path / "other", -X)
    write(tmp_path / "data", X)
    A = OPENERS[opener](tmp_path / "data")
    assert_array_equal(A.compute(), X)
    if how == "copy":
        shutil.copytree(tmp_path / "other", tmp_path / "data", dirs_exist_ok=True)
    else:
        shutil.rmtree(tmp_path / "data")
        os.rename(tmp_path / "other", tmp_path / "data")
    with pytest.raises(ValueError, match="changed"):
        A.compute()
    B = OPENERS[opener](tmp_path / "data")
    assert B.name != A.name
    assert_array_equal(B.compute(), -X)


@pytest.mark.parametrize("chunks", [None, (4, 3)])
@pytest.mark.parametrize("dtype", ["<i2", ">f8", "?"])
def test_an_open_dataset_gives_what_indexing_it_does(tmp_path, dtype, chunks):
    x = np.arange(48).reshape(6, 8).astype(dtype)
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", data=x, chunks=chunks)
        dataset.attrs.update(scale_factor=2.0, MATLAB_class="double")
    with h5py.File(tmp_path / "x.h5") as file:
        assert isinstance(inputs.array_like(file["x"]), OnDisk)
        A = mp.asarray(file["x"], ((4, 0, 2), (5, 3)))
    assert_array_equal(A.compute(), x)


def test_inodes_count_only_on_one_host():
    stamp = stamps.Stamp(8, "1 1", ("a", 1))
    assert not stamp.matches(replace(stamp, inode=("a", 2)))
    assert stamp.matches(replace(stamp, inode=("b", 2)))


def test_a_second_write_through_a_map_after_load(tmp_path):
    if live_arrays._is_in_memory(tmp_path):
        pytest.skip("this file system does not record writes to a map")
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, X.shape)
    mapped[:] = X
    A = mp.load(tmp_path / "x.npy")
    mapped[:] = -X
    with pytest.raises(ValueError, match="changed"):
        A.compute()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a file system in memory")
def test_a_writable_map_of_shared_memory_is_copied():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        mapped = np.memmap(f"{folder}/x", float, "w+", shape=X.shape)
        mapped[:] = X
        A = mp.asarray(mapped)
        mapped[:] = 0
        assert_array_equal(A.compute(), X)


@pytest.mark.parametrize("most", [2**16, 2])
@pytest.mark.parametrize("change", ["rewrite", "delete", "add"])
@pytest.mark.parametrize("opener", ["load", "asarray"])
def test_a_zarr_chunk_behind_a_url(tmp_path, monkeypatch, opener, change, most):
    monkeypatch.setattr(stamps, "_MOST_CHECKSUMS", most)
    url, x = f"memory://{tmp_path.name}/x.zarr", X.copy()
    x[4:, 6:] = 0 if change == "add" else 1
    array = zarr.create_array(url, data=x, chunks=(2, 3), compressors=None)
    A = mp.load(url, 4) if opener == "load" else mp.asarray(zarr.open(url, mode="r"), 4)
    assert_array_equal(A.compute(), x)
    array[4:, 6:] = 0 if change == "delete" else 2
    with pytest.raises(ValueError, match="changed"):
        A.compute()
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_vast_zarr_array_costs_what_its_files_do(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**6, 10**6), chunks=(100, 100), dtype=float)
    array[:6, :8] = X
    matrix = open_matrix(tmp_path)
    assert len(pickle.dumps(matrix)) < 2**19
    assert_array_equal(matrix(slice(6), slice(8)), X)


def test_hdf5_with_its_bytes_in_another_file(tmp_path):
    raw = tmp_path / "raw"
    X.tofile(raw)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, external=str(raw))
    A = mp.load(tmp_path / "x.h5")
    assert_array_equal(A.compute(), X)
    X[:3].tofile(raw)
    with pytest.raises(ValueError, match="raw, which has changed"):
        A.compute()
    with pytest.raises(ValueError, match="truncated"):
        mp.load(tmp_path / "x.h5")
