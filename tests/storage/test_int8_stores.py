"""Int8 tiles in stores, and from files of integers."""

import json
import tracemalloc
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import dask_gemm_mp as mp
from dask_gemm_mp.storage import manifest
from dask_gemm_mp.storage.readers import MatrixFile
from support import normal

DATA = Path(__file__).parents[1] / "data"
X = np.random.default_rng(0).integers(-128, 128, (6, 9), np.int8)
X[0, :2] = -128, 127
G = np.abs(X % 3)


def read_head(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["dask_gemm_mp"]


def assert_holds_integers(A, x, names=("int8",)):
    assert set(A.precision.shares) == set(names)
    exact = x.astype(np.int64)
    assert_array_equal(A.compute(), exact.astype(float), strict=True)
    assert_array_equal((A @ A.T).compute(), (exact @ exact.T).astype(float), strict=True)
    with pytest.raises(OverflowError):
        (A * 2**52 * 4).compute()


def test_a_store_of_integers_takes_a_byte_an_entry(tmp_path):
    mp.save(tmp_path / "a", mp.asarray(X, 4))
    assert sum(file.stat().st_size for file in tmp_path.rglob("c.*")) == X.size
    assert_holds_integers(mp.load(tmp_path / "a"), X)
    generation = zarr.open_group(tmp_path / "a", mode="r")[read_head(tmp_path / "a")["generation"]]
    assert_array_equal(generation["int8-4x4"][0, 1], X[:4, 4:8], strict=True)


def test_tiles_that_tasks_narrow_are_saved_as_int8(tmp_path):
    mp.save(tmp_path / "a", da.from_array(X.astype(np.int64), 4))
    assert_holds_integers(mp.load(tmp_path / "a"), X)


def test_rounded_floats_keep_their_scales(tmp_path):
    A = mp.asarray(normal(6, 6) * np.logspace(-40, 40, 6), 2, "50I:50H")
    mp.save(tmp_path / "a", A)
    B = mp.load(tmp_path / "a")
    assert (B.precision, B.dtype) == (A.precision, A.dtype)
    assert B.compute().tobytes() == A.compute().tobytes()


def test_a_release_that_knows_version_2_refuses_only_int8(tmp_path, monkeypatch):
    mp.save(tmp_path / "int8", X)
    mp.save(tmp_path / "floats", mp.asarray(mp.load(tmp_path / "int8"), precision="float64"))
    monkeypatch.setattr(manifest, "VERSION", 2)
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        mp.load(tmp_path / "int8")
    assert_array_equal(mp.load(tmp_path / "floats").compute(), X)


def test_version_3_stores_have_their_exact_values():
    x = np.array([[-128, 127, 1000], [0, 1, -(2**20)], [2, -3, 4]])
    A = mp.load(DATA / "version3.zarr")
    assert A.precision == mp.PrecisionMap([list("ID"), list("II")])
    assert_holds_integers(A, x, ("float64", "int8"))
    scaled = mp.load(DATA / "version3-scaled.zarr")
    assert_array_equal(scaled.compute(), [[100 * 2.0**70, -(2.0**70), -99 / 1024, 3 / 1024]])


def test_a_damaged_int8_tile_is_refused(tmp_path):
    mp.save(tmp_path / "a", X)
    next(tmp_path.rglob("c.*")).write_bytes((X ^ 1).tobytes())
    with pytest.raises(ValueError, match="checksum"):
        mp.load(tmp_path / "a").compute()


def test_int8_tiles_are_saved_to_npy_as_float64(tmp_path):
    mp.save(tmp_path / "a.npy", mp.asarray(X, 4))
    assert_array_equal(np.load(tmp_path / "a.npy"), X.astype(float), strict=True)


def write_hdf5(path, x, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x).attrs.update(attributes)


def write_netcdf3(path, x, **attributes):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("i", x.shape[0])
        file.createDimension("j", x.shape[1])
        variable = file.createVariable("x", "b" if x.itemsize == 1 else "i", ("i", "j"))
        variable[:] = x
        for key, value in attributes.items():
            setattr(variable, key, value)


WRITERS = {
    "a.npy": np.save,
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "sparse.npz": lambda path, x: scipy.sparse.save_npz(path, scipy.sparse.csr_array(x)),
    "a.zarr": lambda path, x, **attributes: zarr.create_array(path, data=x, attributes=attributes),
    "a.h5": write_hdf5,
    "a.nc": write_netcdf3,
    "a.safetensors": lambda path, x: save_file({"x": x}, path),
    "a.mat": lambda path, x: scipy.io.savemat(path, {"x": x}),
    "a.mtx": lambda path, x: scipy.io.mmwrite(path, x.astype(int), field="integer"),
    "a.csv": lambda path, x: np.savetxt(path, x, "%d", ","),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "x", [X, X > 0, G.astype("u1"), X.astype("i8")], ids=lambda x: x.dtype.name
)
def test_integers_that_fit_load_as_int8(tmp_path, name, x):
    WRITERS[name](tmp_path / name, x)
    A = mp.load(tmp_path / name, (3, 5), header=False, index=False).persist()
    assert A.nbytes == x.size
    assert_holds_integers(A, x)


def test_a_pattern_holds_integers_and_its_repeats_add_up(tmp_path):
    banner = "%%MatrixMarket matrix coordinate pattern general\n2 2 301\n"
    (tmp_path / "a").write_text(banner + "1 1\n" + "2 2\n" * 300)
    assert_holds_integers(mp.load(tmp_path / "a"), np.diag([1, 300]), ["float64"])


@pytest.mark.parametrize(
    ("dtype", "large", "wide"),
    [("u1", 128, "float16"), (">i2", -129, "float32"), ("u8", 2**20, "float64")],
)
def test_only_the_tiles_that_fit_are_narrowed(tmp_path, client, dtype, large, wide):
    x = np.ones((2, 600), dtype)
    x[1, 599] = large
    np.save(tmp_path / "a", x)
    A = mp.load(tmp_path / "a.npy", (2, (300, 0, 300)))
    assert_holds_integers(A, x, [wide])
    A = A.persist()
    assert A.precision.names.tolist() == [["int8", "int8", wide]]
    assert_holds_integers(A, x, [wide, "int8"])


@pytest.mark.parametrize("kind", ["u1", "i8", "masked", "PLINK"])
def test_load_reads_no_tile(tmp_path, monkeypatch, kind):
    path = tmp_path / "a.h5"
    if kind == "PLINK":
        path = write_plink(tmp_path, G)
    elif kind == "masked":
        write_hdf5(path, G, missing_value=-1)
    else:
        write_hdf5(path, G.astype(kind))
    read, places = MatrixFile.__call__, []
    monkeypatch.setattr(MatrixFile, "__call__", lambda *a: places.append(a[1:]) or read(*a))
    A = mp.load(path, (3, 9))
    repr(A), A.precision, A.nbytes
    assert places == []
    assert_array_equal(A.compute(), G)
    assert len(places) == 2


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr"])
@pytest.mark.parametrize("column", [0, 299])
def test_fill_values_are_never_numbers(tmp_path, name, column):
    x = np.ones((2, 300), np.int8)
    WRITERS[name](tmp_path / f"whole-{name}", x, missing_value=-1)
    whole = mp.load(tmp_path / f"whole-{name}", 200)
    assert_array_equal(whole.compute(), x.astype(np.float32), strict=True)
    x[1, column] = -1
    WRITERS[name](tmp_path / name, x, missing_value=-1)
    A = mp.load(tmp_path / name, 200)
    assert_array_equal(A.compute(), np.where(x < 0, np.nan, x).astype(np.float32), strict=True)
    assert_array_equal((A @ A.T).compute(), [[300, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize("cell", ["nan", "NA", "1.0", "1e0", "128", "-0", "9" * 30])
def test_one_cell_makes_a_table_floats(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"a,b\n7,2\n3,{cell}\n")
    A = mp.load(tmp_path / "a.csv")
    expected = np.array([[7, 2], [3, float(cell.replace("NA", "nan"))]])
    assert (A.precision.shares, A.compute().tobytes()) == ({"float64": 1}, expected.tobytes())


def write_plink(folder, counts):
    """Write allele counts, with -1 for a missing call. Padding has the code of a missing call."""
    samples, variants = counts.shape
    codes = np.array([3, 2, 0, 1], np.uint8)[counts.T]
    codes = np.pad(codes, ((0, 0), (0, -samples % 4)), constant_values=1).reshape(variants, -1, 4)
    packed = (codes << np.array([0, 2, 4, 6], np.uint8)).sum(-1, np.uint8)
    (folder / "g.bed").write_bytes(bytes.fromhex("6c1b01") + packed.tobytes())
    (folder / "g.fam").write_text("f 1 0 0 1 -9\n" * samples)
    (folder / "g.bim").write_text("1 rs 0 1 G A\n" * variants)
    return folder / "g.bed"


def test_plink_is_float64_whether_or_not_a_call_is_missing(tmp_path):
    counts = np.tile(G, 40)
    whole = mp.load(write_plink(tmp_path, counts), (5, 200))
    assert_array_equal(whole.compute(), counts.astype(float), strict=True)
    counts[5, -1] = -1
    A = mp.load(write_plink(tmp_path, counts), (5, 200))
    expected = np.where(counts < 0, np.nan, counts)
    assert_array_equal(A.compute(), expected, strict=True)
    assert_array_equal((A @ A.T).compute(), expected @ expected.T)


@pytest.mark.parametrize("kind", ["i1", "?", "u1"])
def test_no_float_copy_is_made(tmp_path, kind):
    x = np.ones((1024, 1024), np.int8)
    path = tmp_path / "a.npy"
    np.save(path, x.astype(kind))
    mp.load(path, 1024).persist()  # This imports and compiles what the next call needs.
    tracemalloc.start()
    try:
        mp.load(path, 1024).persist()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert x.size <= peak < 4 * x.size
