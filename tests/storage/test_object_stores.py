"""What is asked of an object store, as counted by a file system that stands in for S3."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import dask_gemm_mp as mp
from support import normal


class Download(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)


class Bucket(AbstractFileSystem):
    """One bucket of objects. Like s3fs it reads far ahead, and takes a folder for a bucket."""

    protocol = "s3"

    def ls(self, path, detail=True):
        found = {}
        for key, data in list(self.objects.items()):
            if key == path or key.startswith(path + "/"):
                name = "/".join(key.split("/")[: path.count("/") + 2])
                kind = "file" if name == key else "directory"
                found[name] = {"name": name, "size": len(data), "type": kind, "ETag": hash(data)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create" and path in self.objects:
            raise FileExistsError(path)
        if not path.startswith("bucket/"):
            raise FileNotFoundError("The specified bucket does not exist")
        self.objects[path] = value

    def cat_file(self, path, start=None, end=None):
        if path not in self.objects:
            raise FileNotFoundError(path)
        data = self.objects[path][start:end]
        self.downloads.append(len(data))
        return data

    def cat_ranges(self, paths, starts, ends):
        self.batches.append(len(paths))
        return super().cat_ranges(paths, starts, ends)

    def _open(self, path, mode, block_size=None, **options):
        return Download(self, path, mode, block_size or 50 * 2**20, **options)

    def rm_file(self, path):
        self.objects.pop(path, None)

    def makedirs(self, path, exist_ok=False):
        pytest.fail("this would create or remove a bucket")

    mkdir = rmdir = makedirs


@pytest.fixture
def bucket(monkeypatch):
    fresh = type("Fresh", (Bucket,), {"objects": {}, "downloads": [], "batches": []})
    monkeypatch.setitem(_registry, "s3", fresh)
    return fresh()


def test_saving_leaves_buckets_alone(bucket):
    mp.save("s3://bucket/K.zarr", [[1.0]])
    mp.save("s3://bucket/K.zarr", [[2.0]], overwrite=True)
    assert mp.load("s3://bucket/K.zarr").compute() == 2
    with pytest.raises(FileNotFoundError, match=r"s3://mistyped/K\.zarr.*bucket does not exist"):
        mp.save("s3://mistyped/K.zarr", [[1.0]])
    assert len(bucket.objects) == 4


def test_a_zarr_array_is_stamped_from_one_listing(bucket, tmp_path, monkeypatch):
    x = normal(8, 8)
    zarr.create_array(tmp_path, data=x, chunks=(2, 2), compressors=None)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        bucket.pipe_file(f"bucket/x/{path.relative_to(tmp_path).as_posix()}", path.read_bytes())
    asked, info = [], bucket.info
    monkeypatch.setattr(type(bucket), "info", lambda _, path: asked.append(path) or info(path))
    A = mp.load("s3://bucket/x", chunks=4)
    assert not [path for path in asked if "/c/" in path]
    np.testing.assert_array_equal(A.compute(), x)
    bucket.pipe_file("bucket/x/c/3/3", bytes(32))
    with pytest.raises(ValueError, match="changed on disk since it was opened"):
        A.compute()


def test_a_key_with_brackets_keeps_one_generation(bucket):
    for value in (1.0, 2.0, 3.0):
        mp.save("s3://bucket/run[1]/K.zarr", [[value]], overwrite=True)
    assert len(bucket.objects) == 4


@pytest.mark.parametrize("chunks", [(-1, 2000), -1])
def test_short_answers_are_completed(bucket, monkeypatch, chunks):
    x, stream = normal(3, 20_000), io.BytesIO()
    np.save(stream, x)
    bucket.pipe_file("bucket/x.npy", stream.getvalue())
    A, whole = mp.load("s3://bucket/x.npy", chunks=chunks), bucket.cat_file
    monkeypatch.setattr(type(bucket), "cat_file", lambda _, *a, **k: whole(*a, **k)[:9001])
    np.testing.assert_array_equal(A.compute(), x)


def test_a_chunked_hdf5_file_is_downloaded_once(bucket):
    x, stream = normal(1024, 1024), io.BytesIO()
    with h5py.File(stream, "w") as file:
        file.create_dataset("x", data=x, chunks=(128, 128))
    bucket.pipe_file("bucket/x.h5", stream.getvalue())
    np.testing.assert_array_equal(mp.load("s3://bucket/x.h5", chunks=256).compute(), x)
    assert sum(bucket.downloads) < 1.2 * x.nbytes
    assert len(bucket.downloads) < 2 * 64


@pytest.mark.parametrize("order", "CF")
def test_the_rows_of_a_wide_tile_are_requested_together(bucket, order):
    x, stream = normal(70, 20_000), io.BytesIO()
    x, chunks = (x, (70, 2000)) if order == "C" else (x.T, (2000, 70))
    np.save(stream, x)
    bucket.pipe_file("bucket/x.npy", stream.getvalue())
    np.testing.assert_array_equal(mp.load("s3://bucket/x.npy", chunks=chunks).compute(), x)
    assert sum(bucket.downloads) < 1.05 * x.nbytes
    assert sorted(bucket.batches) == 10 * [6] + 10 * [64]


def test_a_tile_of_whole_rows_is_one_request(bucket):
    x, stream = normal(64, 20_000), io.BytesIO()
    np.save(stream, x)
    bucket.pipe_file("bucket/x.npy", stream.getvalue())
    A = mp.load("s3://bucket/x.npy", chunks=(16, -1))
    bucket.downloads.clear()
    np.testing.assert_array_equal(A.compute(), x)
    assert bucket.downloads == 4 * [x.nbytes // 4]
