"""npy, npz, safetensors, HDF5 and Zarr files, read tile by tile."""

import base64
import gzip
import io
import json
import os
import pickle
import struct
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5netcdf
import h5py
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import zarr
from numpy.testing import assert_array_equal
from scipy import sparse

import dask_gemm_mp as mp
from dask_gemm_mp.storage import fs, manifest
from dask_gemm_mp.storage.readers import open_matrix

ALL = slice(None)
X = np.arange(35.0).reshape(5, 7) / 4


def is_store(path):
    return manifest.is_store(fs.locate(str(path), None))


def whole(path, **options):
    return open_matrix(path, **options)(ALL, ALL)


def refusal(path, match, **options):
    with pytest.raises(ValueError, match=match) as caught:
        open_matrix(path, **options)
    message = str(caught.value)
    assert os.path.basename(str(path)).split(":")[0] in message
    assert "\n" not in message
    return message


def through_file(save):
    def write(path, x):
        with open(path, "wb") as file:
            save(file, x)

    return write


def write_hdf5(path, x, userblock_size=0, **options):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("group/x", data=x, **options)


def write_zarr(path, x, **options):
    zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=(4, 256), **options)[:] = x


def age(path):
    """Backdate files, so that a change shows even where timestamps are coarse."""
    for item in [path, *path.rglob("*")]:
        os.utime(item, (1e9, 1e9))


WRITERS = {
    "npy": through_file(np.save),
    "npy fortran": through_file(lambda f, x: np.save(f, np.asfortranarray(x))),
    "npy big-endian": through_file(lambda f, x: np.save(f, x.astype(x.dtype.newbyteorder(">")))),
    "npy version-3": through_file(lambda f, x: np.lib.format.write_array(f, x, (3, 0))),
    "npz": through_file(lambda f, x: np.savez(f, v=np.ones(3), x=x)),
    "npz deflated": through_file(lambda f, x: np.savez_compressed(f, x=np.asfortranarray(x))),
    "safetensors": lambda p, x: safetensors.numpy.save_file(
        {"b": np.ones(3), "x": x}, p, {"k": ""}
    ),
    "HDF5": write_hdf5,
    "HDF5 user-block": lambda p, x: write_hdf5(p, x, 1024, dtype=x.dtype.newbyteorder(">")),
    "HDF5 chunked": lambda p, x: write_hdf5(p, x, chunks=True, compression="gzip"),
    "Zarr 2": lambda p, x: write_zarr(p, x, zarr_format=2, order="F"),
    "Zarr 3": write_zarr,
    "Zarr sharded": lambda p, x: write_zarr(p, x, shards=(8, 512)),
}


@pytest.fixture
def remote(tmp_path):
    root = f"memory://{tmp_path.name}"
    filesystem = fsspec.filesystem("memory")

    def upload(path):
        filesystem.put(str(path), f"{root}/{path.name}", recursive=True)
        return f"{root}/{path.name}"

    yield upload
    filesystem.rm(root, recursive=True)


@pytest.mark.parametrize("writer", WRITERS)
def test_random_tiles_match_numpy(tmp_path, writer):
    rng = np.random.default_rng(0)
    cases = [((1, 1), "f8"), ((9, 13), "f2"), ((5, 1200), "f8"), ((6, 3), "i2"), ((3, 4), "?")]
    for index, (shape, dtype) in enumerate(cases):
        x = rng.integers(-3, 99, shape).astype(dtype)
        path = tmp_path / f"misleading{index}.csv"
        WRITERS[writer](path, x)
        matrix = pickle.loads(pickle.dumps(open_matrix(path)))
        assert (matrix.kind, matrix.shape, matrix.dtype) == (writer.split()[0], shape, x.dtype)
        assert matrix.in_memory is None
        assert len(pickle.dumps(matrix)) < 2000
        tiles = [[slice(*sorted(rng.integers(0, n + 2, 2))) for n in shape] for _ in range(6)]
        tiles.append([ALL, ALL])
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(matrix, *zip(*tiles, strict=True)))
        for (rows, cols), tile in zip(tiles, results, strict=True):
            assert_array_equal(tile, x[rows, cols], strict=True)
            assert tile.flags.writeable


@pytest.mark.parametrize("writer", WRITERS)
def test_urls(tmp_path, remote, writer):
    WRITERS[writer](tmp_path / "x", X)
    assert_array_equal(open_matrix(remote(tmp_path / "x"))(slice(1, 4), slice(2, 5)), X[1:4, 2:5])


@pytest.mark.parametrize("writer", ["npy", "npz", "npz deflated", "safetensors", "HDF5"])
def test_a_tile_takes_little_memory(tmp_path, writer):
    WRITERS[writer](tmp_path / "x", np.ones((64, 2**17)))
    tracemalloc.start()
    try:
        tile = open_matrix(tmp_path / "x")(ALL, slice(-8, None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(tile, np.ones((64, 8)))
    assert peak < (2**23 if "deflated" in writer else 2**20)


def test_narrow_tiles_of_a_tall_matrix(tmp_path):
    x = np.arange(3e5).reshape(-1, 3)
    np.save(tmp_path / "x.npy", x)
    assert_array_equal(open_matrix(tmp_path / "x.npy")(slice(1, None), slice(1, 3)), x[1:, 1:])


def test_steps_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(ValueError, match="step 1"):
        open_matrix(tmp_path / "x.npy")(slice(0, 4, 2), ALL)


@pytest.mark.parametrize("writer", ["npy", "npz deflated", "safetensors", "HDF5 chunked"])
def test_changes_after_opening(tmp_path, writer):
    path = tmp_path / "x"
    WRITERS[writer](path, X)
    age(path)
    matrix = open_matrix(path)
    assert open_matrix(path).token == matrix.token
    WRITERS[writer](path, X + 1)
    assert open_matrix(path).token != matrix.token
    with pytest.raises(ValueError, match="changed on disk since it was opened"):
        matrix(ALL, ALL)
    os.truncate(path, 140)
    with pytest.raises(ValueError, match="truncated"):
        matrix(ALL, ALL)
    refusal(path, "truncated|incomplete")
    path.unlink()
    with pytest.raises(FileNotFoundError):
        matrix(ALL, ALL)


def test_a_remote_change_is_noticed(tmp_path, remote):
    np.save(tmp_path / "x.npy", X)
    matrix = open_matrix(remote(tmp_path / "x.npy"))
    np.save(tmp_path / "x.npy", np.ones((9, 9)))
    remote(tmp_path / "x.npy")
    with pytest.raises(ValueError, match="changed"):
        matrix(ALL, ALL)


@pytest.mark.parametrize("change", ["rewrite", "delete"])
def test_a_changed_zarr_chunk_is_noticed(tmp_path, change):
    write_zarr(tmp_path / "x", X)
    age(tmp_path / "x")
    matrix = open_matrix(tmp_path / "x")
    assert open_matrix(tmp_path / "x").token == matrix.token
    if change == "rewrite":
        zarr.open(tmp_path / "x", mode="r+")[0, 0] = 9
    else:
        (tmp_path / "x/c/0/0").unlink()
    assert open_matrix(tmp_path / "x").token != matrix.token
    with pytest.raises(ValueError, match="changed"):
        matrix(ALL, ALL)


def test_names(tmp_path, monkeypatch, remote):
    monkeypatch.chdir(tmp_path)
    np.savez("at 12:30.npz", **{"A": X, "b:0": X.T, "v": np.ones(3)})
    message = refusal("at 12:30.npz", r"FILE:NAME.*'A' \(5, 7\), 'b:0' \(7, 5\)$")
    assert "2 matrices" in message
    refusal("at 12:30.npz:C", "no array is named 'C'.*'A'")
    refusal("at 12:30.npz:A", "one name", name="b:0")
    first, second = open_matrix("at 12:30.npz", "A"), open_matrix("at 12:30.npz:b:0")
    assert (second.path, second.name) == (str(tmp_path / "at 12:30.npz"), "b:0")
    assert first.token != second.token
    monkeypatch.chdir(tmp_path.parent)
    assert_array_equal(second(ALL, ALL), X.T)
    assert_array_equal(whole(f"file://{tmp_path}/at 12:30.npz:A"), X)
    assert_array_equal(whole(remote(tmp_path / "at 12:30.npz") + ":b:0"), X.T)


def test_chained_url(tmp_path):
    np.savez(tmp_path / "x.npz", A=X)
    assert_array_equal(whole(f"zip://A.npy::file://{tmp_path}/x.npz"), X)


def test_paths_that_are_no_matrix(tmp_path):
    for missing in (tmp_path / "x.npy", f"{tmp_path}/x.npz:A", "memory://nothing/x.npy", ""):
        with pytest.raises(FileNotFoundError):
            open_matrix(missing)
        assert not is_store(missing)
    refusal(tmp_path, "folder")
    np.save(tmp_path / "x.npy", X)
    refusal(f"{tmp_path}/x.npy:A", "without a name")


@pytest.mark.parametrize("writer", ["npy", "npz"])
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (X.astype(complex), "complex"),
        (X.astype(object), "never unpickled"),
        (X.astype(str), "strings"),
        (np.zeros((2, 2), "f8,i4"), "structured"),
        (np.zeros((2, 2), "M8[s]"), "dates"),
        (X.astype(ml_dtypes.bfloat16), "bfloat16"),
        (X.astype(ml_dtypes.float8_e5m2), "how NumPy saves bfloat16 and float8"),
        (X.astype(ml_dtypes.float8_e4m3fn), "how NumPy saves bfloat16 and float8"),
        (np.ones((2, 2, 2)), r"\(2, 2, 2\)"),
        (np.ones(2), r"\(2,\)"),
    ],
)
def test_other_arrays_are_refused(tmp_path, writer, x, cause):
    through_file(np.save if writer == "npy" else np.savez)(tmp_path / "x", x)
    refusal(tmp_path / "x", cause)


def test_headers_that_claim_too_much(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    tensors = json.dumps({"x": {"dtype": "F64", "shape": [10**7] * 2, "data_offsets": [0, 8]}})
    (tmp_path / "tensor").write_bytes(struct.pack("<Q", len(tensors)) + tensors.encode() + bytes(8))
    (tmp_path / "length").write_bytes(struct.pack("<Q", 2**50) + tensors.encode())
    for path in tmp_path.iterdir():
        refusal(path, "header.* claims")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_sparse_npz(tmp_path, layout):
    sparse.save_npz(tmp_path / "x.npz", sparse.coo_array(np.triu(X)).asformat(layout))
    matrix = open_matrix(tmp_path / "x.npz")
    assert sparse.issparse(matrix.in_memory)
    assert_array_equal(mp.load(tmp_path / "x.npz", chunks=3).compute(), np.triu(X))


def test_sparse_npz_with_a_wild_index(tmp_path):
    members = {"format": b"csc", "shape": (2, 1), "data": [1.0], "indptr": [0, 1]}
    np.savez(tmp_path / "x.npz", indices=[10**9], **members)
    refusal(tmp_path / "x.npz", "damaged")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_safetensors_are_kept(tmp_path, name):
    x = X.astype(getattr(ml_dtypes, name))
    safetensors.numpy.save_file({"x": x}, tmp_path / "x")
    tile = pickle.loads(pickle.dumps(open_matrix(tmp_path / "x")))(slice(1, 3), slice(2, 6))
    assert tile.dtype == x.dtype
    assert tile.tobytes() == x[1:3, 2:6].tobytes()


def test_hdf5_names_and_types(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("run/1/K", data=X, chunks=(2, 3))
        file["z"] = X.astype(complex)
        file["words"] = [["a", "b"]]
        file["link"] = h5py.SoftLink("/run/1/K")
    refusal(tmp_path / "x.h5", "'run/1/K'.*'z'")
    refusal(tmp_path / "x.h5", "no array is named 'run'", name="run")
    refusal(tmp_path / "x.h5", "complex", name="z")
    refusal(tmp_path / "x.h5", "strings", name="words")
    for name in ("run/1/K", "/run/1/K", "link"):
        matrix = open_matrix(f"{tmp_path}/x.h5:{name}")
        assert_array_equal(matrix(ALL, ALL), X)


def test_hdf5_data_in_another_file(tmp_path):
    write_hdf5(tmp_path / "part.h5", X)
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "group/x", X.shape)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink("part.h5", "group/x")
    for name in ("virtual", "linked"):
        assert_array_equal(whole(tmp_path / "x.h5", name=name), X)
    (tmp_path / "part.h5").unlink()
    refusal(tmp_path / "x.h5", "part.h5.*missing", name="virtual")


def test_missing_h5py_names_the_extra(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "x.h5", X)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"dask-gemm-mp\[hdf5\]"):
        open_matrix(tmp_path / "x.h5")


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (
            np.int16([[2, -999]]),
            {"_FillValue": -999, "scale_factor": np.float32(0.5), "add_offset": np.float32(10)},
            np.float32([[11, np.nan]]),
        ),
        (np.int16([[2, 4]]), {"scale_factor": 0.1}, np.float64([[0.2, 0.4]])),
        (np.float32([[1e20, 3]]), {"missing_value": 1e20}, np.float32([[np.nan, 3]])),
        (np.int32([[-1, -2]]), {"missing_value": [-1, -2]}, np.float64([[np.nan, np.nan]])),
        (np.int8([[-1, -2]]), {"_Unsigned": "true", "_FillValue": -1}, np.float32([[np.nan, 254]])),
        (np.int16([[-9, 9]]), {"valid_range": np.int16([0, 9])}, np.float32([[np.nan, 9]])),
        (np.float32([[0.1, 0.2]]), {"valid_max": 0.1}, np.float32([[0.1, np.nan]])),
        (np.int16([[2, 4]]), {"valid_min": 3, "scale_factor": 2.0}, np.float64([[np.nan, 8]])),
        (np.int16([[2, 4]]), {"valid_max": 4.0, "scale_factor": 2.0}, np.float64([[4, np.nan]])),
        (
            np.int8([[-1, -2]]),
            {"_Unsigned": "true", "valid_range": np.int8([0, -2])},
            np.float32([[np.nan, 254]]),
        ),
        (np.int8([[-1, 2]]), {"_Unsigned": "true"}, np.uint8([[255, 2]])),
        (np.uint8([[200, 2]]), {"_Unsigned": "false"}, np.int8([[-56, 2]])),
        (
            np.uint8([[200, 255]]),
            {"_Unsigned": "false", "_FillValue": 255},
            np.float32([[-56, np.nan]]),
        ),
    ],
)
def test_netcdf_packing(tmp_path, stored, attributes, expected):
    attributes = dict(attributes)
    with h5netcdf.File(tmp_path / "x.nc", "w") as file:
        file.dimensions = {"y": 1, "x": 2}
        file.create_variable("x", ("x",), data=[0.0, 1.0])
        fill = attributes.pop("_FillValue", None)
        file.create_variable("t", ("y", "x"), data=stored, fillvalue=fill).attrs.update(attributes)
    assert_array_equal(whole(tmp_path / "x.nc"), expected, strict=True)


def test_unwritten_netcdf_entries_are_nan(tmp_path):
    with h5py.File(tmp_path / "x.nc", "w") as file:
        variable = file.create_dataset("t", (1, 2), "f4", fillvalue=9.969209968386869e36)
        variable[0, 0] = 1
        file["x"] = [0, 1]
        file["x"].make_scale()
        variable.dims[1].attach_scale(file["x"])
    assert_array_equal(whole(tmp_path / "x.nc"), [[1, np.nan]])


def test_matlab_stores_the_transpose(tmp_path):
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=512) as file:
        file.create_dataset("A", data=X.T, chunks=(3, 2)).attrs["MATLAB_class"] = np.bytes_(
            "double"
        )
        file.create_dataset("note", data=np.uint16([[65]])).attrs["MATLAB_class"] = np.bytes_(
            "char"
        )
        file["#refs#/a"] = X
    with open(tmp_path / "x.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    matrix = open_matrix(tmp_path / "x.mat")
    assert (matrix.kind, matrix.shape) == ("MATLAB 7.3", (5, 7))
    assert_array_equal(matrix(slice(1, 3), slice(2, 7)), X[1:3, 2:])


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups(tmp_path, version):
    group = zarr.open_group(tmp_path / "g", mode="w", zarr_format=version)
    group.create_array("deep/A", data=X, chunks=(2, 3))
    (tmp_path / "g/README").write_text("notes")
    matrix = open_matrix(tmp_path / "g")
    assert matrix.name == "deep/A"
    group.create_array("B", data=X.T)
    refusal(tmp_path / "g", "'B'.*'deep/A'")
    assert_array_equal(whole(f"{tmp_path}/g:B"), X.T)
    assert not is_store(tmp_path / "g")
    assert not is_store(tmp_path / "g/B")
    assert not is_store(tmp_path / "g/README")


def test_a_store_is_no_plain_zarr_group(tmp_path, remote):
    mp.save(tmp_path / "g", X)
    assert is_store(tmp_path / "g")
    assert is_store(remote(tmp_path / "g"))
    refusal(tmp_path / "g", "mp.load")


def test_zarr_as_xarray_packs_it(tmp_path):
    stored = np.float32([[4, -9]])
    old = {"_ARRAY_DIMENSIONS": ["y", "x"], "scale_factor": 0.5}
    write_zarr(tmp_path / "2", stored, zarr_format=2, fill_value=-9, attributes=old)
    new = {"_FillValue": base64.b64encode(struct.pack("<d", -9)).decode(), "scale_factor": 0.5}
    write_zarr(tmp_path / "3", stored, attributes=new)
    for version in "23":
        assert_array_equal(whole(tmp_path / version), [[2, np.nan]])


def test_a_pickle_codec_is_never_run(tmp_path):
    write_zarr(tmp_path / "x", X, zarr_format=2, filters=[numcodecs.Pickle()])
    refusal(tmp_path / "x", "never unpickled")


UNKNOWN = "unknown format; save the matrix as Zarr, npy"


def write_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.xml", "")


@pytest.mark.parametrize(
    ("write", "remedy"),
    [
        (lambda p: p.write_bytes(b"CDF\x05" + bytes(44)), "CDF-5.*nccopy"),
        (lambda p: p.write_bytes(b"l\x1b\x10" + bytes(9)), "pgen.*plink2 --make-bed"),
        (lambda p: p.write_bytes(b"l\x1b\x00" + bytes(9)), "by samples.*plink --make-bed"),
        (lambda p: p.write_bytes(b"PAR1\x15\x04"), "Parquet.*read_parquet"),
        (lambda p: p.write_text(f"SIMPLE  ={'T':>21}".ljust(2880)), "FITS.*astropy"),
        (write_workbook, UNKNOWN),
        (lambda p: p.write_bytes(pickle.dumps(X)), UNKNOWN),
        (
            lambda p: p.write_bytes(gzip.compress(b"\x93NUMPY\x01\x00")),
            "only the last two may be compressed",
        ),
        (lambda p: p.write_bytes(gzip.compress(b"1,2\n" * 99)[:-9]), "incomplete"),
        (lambda p: p.write_bytes(b"\x93NUMPY\x01\x00\x04\x00{{{{"), "damaged"),
        (lambda p: p.write_text("version https://git-lfs\noid sha256:ab\nsize 12\n"), UNKNOWN),
        (lambda p: p.write_text("<!DOCTYPE html>"), UNKNOWN),
        (X.tofile, UNKNOWN),
        (lambda p: p.touch(), "empty"),
    ],
)
def test_formats_that_cannot_be_read(tmp_path, write, remedy):
    write(tmp_path / "x.npy")
    refusal(tmp_path / "x.npy", remedy)
