"""A save loses no rival's matrix, no labels and no permissions."""

import errno
import io
import os
import stat
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp
from dask_gemm_mp.storage import npy_output
from dask_gemm_mp.storage.fs import locate
from dask_gemm_mp.storage.store import Store
from support import normal

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's locks or access lists")
NAMES = ["a.zarr", "a.npy"]
X = normal(4, 6)


def fail_with(number):
    def fail(*args, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_of_two_saves_that_end_at_once_one_fails(tmp_path, monkeypatch, name, has_links):
    barrier = threading.Barrier(2, timeout=30)
    link = os.link if has_links else fail_with(errno.EPERM)

    def link_together(*paths):
        barrier.wait()
        link(*paths)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(mp.save, tmp_path / name, [[value]]) for value in (0.0, 1.0)]
    errors = [save.exception() for save in saves]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], FileExistsError)
    assert mp.load(tmp_path / name).compute() == winner
    assert not list(tmp_path.rglob("*.partial"))
    assert len(list(tmp_path.rglob("g-*"))) == (name == "a.zarr")


def modes(top, kind):
    return {stat.S_IMODE(path.stat().st_mode) for path in top.rglob("*") if kind(path)}


@pytest.mark.parametrize(("files", "folders"), [(0o600, 0o755), (0o600, 0o700), (0o660, 0o2770)])
@pytest.mark.parametrize("name", NAMES)
def test_replacing_keeps_the_modes(tmp_path, client, name, files, folders):
    mp.save(tmp_path / name, X)
    for path in tmp_path.rglob("*"):
        path.chmod(folders if path.is_dir() else files)
    mp.save(tmp_path / name, mp.asarray(X, 3, "50D:50S"), overwrite=True)
    assert modes(tmp_path, os.path.isfile) == {files}
    assert modes(tmp_path, os.path.isdir) <= {folders}


def test_tiles_stay_private_under_public_metadata(tmp_path):
    mp.save(tmp_path, X)
    next(tmp_path.rglob("c.*")).chmod(0o600)
    mp.save(tmp_path, X, overwrite=True)
    assert modes(tmp_path, lambda path: path.match("c.*")) == {0o600}


@linux
@pytest.mark.parametrize("name", NAMES)
def test_replacing_keeps_access_lists(tmp_path, name):
    # The owner and user 1234 may read. The group may not, although the mode is 640.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    mp.save(tmp_path / name, X)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        try:
            os.setxattr(path, "system.posix_acl_access", acl)
        except OSError:
            pytest.skip("the file system has no access lists")
    mp.save(tmp_path / name, X, overwrite=True)
    files = filter(os.path.isfile, tmp_path.rglob("*"))
    assert {os.getxattr(path, "system.posix_acl_access") for path in files} == {acl}


@linux
def test_another_group_does_not_get_the_rights_of_the_old_one(tmp_path, monkeypatch):
    path = tmp_path / "a.npy"
    mp.save(path, X)
    path.chmod(0o664)
    try:
        os.chown(path, -1, max(set(os.getgroups()) - {os.getegid()}, default=1234))
    except OSError:
        pytest.skip("this user has one group")
    monkeypatch.setattr(os, "chown", fail_with(errno.EPERM))
    mp.save(path, X, overwrite=True)
    assert modes(tmp_path, os.path.isfile) == {0o644}


@linux
def test_every_page_of_a_npy_file_is_locked_while_it_is_written(tmp_path, monkeypatch):
    import fcntl

    locks = []

    class Watched(io.FileIO):
        def write(self, data):
            # A lock of an open file conflicts with those of its own process, as a rival's would.
            first, last = self.tell(), self.tell() + len(data) - 1
            for byte in (first // 2**16 * 2**16, last | (2**16 - 1)):
                query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
                answer = fcntl.fcntl(self, fcntl.F_OFD_GETLK, query)
                locks.append(struct.unpack_from("h", answer)[0])
            return super().write(data)

    def watch(path, mode):
        # The header is written before the file has a size, and before any worker starts.
        return io.BufferedRandom((Watched if os.path.getsize(path) else io.FileIO)(path, "r+"))

    monkeypatch.setattr(npy_output, "open", watch, raising=False)
    x = normal(90, 300)
    mp.save(tmp_path / "x.npy", mp.asarray(x, chunks=(40, 70)))
    assert set(locks) == {fcntl.F_WRLCK}
    assert_array_equal(np.load(tmp_path / "x.npy"), x)


def test_a_npy_file_where_locks_are_absent_or_broken(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "lockf", fail_with(errno.ENOLCK))
    with pytest.raises(OSError, match=r"write a \.zarr store"):
        mp.save(tmp_path / "x.npy", X)
    assert not os.listdir(tmp_path)
    monkeypatch.setattr(fcntl, "lockf", fail_with(errno.ENOSYS))
    mp.save(tmp_path / "x.npy", X)
    assert_array_equal(np.load(tmp_path / "x.npy"), X)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("array", "remedy"),
    [
        (xr.DataArray(X, {"y": list("abcd")}, ("y", "x")), "to_zarr or to_netcdf"),
        (xr.DataArray(X, {"y": list("abcd")}, ("y", "x")).chunk(), "to_zarr or to_netcdf"),
        (xr.Dataset({"v": (("y", "x"), X)}), "to_zarr or to_netcdf"),
        (pd.DataFrame(X, columns=list("abcdef")), "to_parquet.*to_numpy"),
        (pd.DataFrame(X)[::-1], "to_parquet.*to_numpy"),
    ],
)
def test_labels_are_not_dropped(tmp_path, name, array, remedy):
    with pytest.raises(ValueError, match=remedy):
        mp.save(tmp_path / "new" / name, array)
    assert not os.listdir(tmp_path)


def test_a_store_holds_the_labels_of_a_product(tmp_path):
    rows = pd.MultiIndex.from_tuples([("a", 1), ("a", 2.5)])
    left = pd.DataFrame(np.eye(2), rows, ["p", "q"])
    right = pd.DataFrame(np.eye(2), ["p", "q"], ["v", "u"])
    mp.save(tmp_path / "a", mp.gemm(left, right))
    stored = Store.open(locate(str(tmp_path / "a"), None))
    assert stored.manifest.labels == (tuple(rows), ("v", "u"))
    left.index = pd.date_range("2020", periods=2)
    with pytest.raises(ValueError, match="cannot hold the label Timestamp"):
        mp.save(tmp_path / "b", mp.gemm(left, right))
    assert os.listdir(tmp_path) == ["a"]


def test_saved_tables_are_still_paired_by_their_labels(tmp_path):
    (tmp_path / "a.csv").write_text(",p,q\nmix,1.0,10.0\n")
    (tmp_path / "b.csv").write_text(",cost\nq,2.0\np,1.0\n")
    for name in "ab":
        mp.save(tmp_path / name, mp.load(tmp_path / f"{name}.csv"))
    assert (mp.load(tmp_path / "a") @ mp.load(tmp_path / "b")).compute() == 21


@pytest.mark.parametrize("wrap", [pd.DataFrame, xr.DataArray])
def test_an_array_without_labels_is_saved(tmp_path, wrap):
    mp.save(tmp_path / "run.1", wrap(X))
    assert_array_equal(mp.load(tmp_path / "run.1").compute(), X)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("g.nc", "to_netcdf"), ("g.H5", "to_hdf5"), ("g.csv", "savetxt"), ("g.zarr.zip", "archiver")],
)
def test_a_store_does_not_take_the_name_of_another_format(tmp_path, name, remedy):
    with pytest.raises(ValueError, match=remedy):
        mp.save(tmp_path / name, X)
    assert not os.listdir(tmp_path)
    mp.save(tmp_path / "a", X)
    (tmp_path / "a").rename(tmp_path / name)
    mp.save(tmp_path / name, 2 * X, overwrite=True)
    assert_array_equal(mp.load(tmp_path / name).compute(), 2 * X)
