"""NetCDF-3, zipped Zarr and PLINK."""

import shutil

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from scipy.io import netcdf_file

import dask_gemm_mp as mp

X = np.arange(35.0).reshape(5, 7) / 4
NAN = np.nan


def values(path, **options):
    return mp.load(path, chunks=3, **options).compute()


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF3_64BIT"])
@pytest.mark.parametrize("unlimited", [(), ("t",)])
def test_netcdf3(tmp_path, version, unlimited):
    path, x = tmp_path / "x.nc", np.where(X == 1, NAN, X)
    dataset = xr.Dataset({"a": (("t", "x"), x), "b": (("t", "x"), -x)}, {"t": range(5)})
    packing = {"b": {"dtype": "i2", "scale_factor": 0.25, "add_offset": 3.0, "_FillValue": 99}}
    dataset.to_netcdf(
        path, format=version, engine="scipy", encoding=packing, unlimited_dims=unlimited
    )
    assert_array_equal(values(path, name="a"), x)
    assert_array_equal(values(f"{path}:b"), -x)
    with pytest.raises(ValueError, match="2 matrices"):
        mp.load(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        mp.load(path, name="b")


def test_unwritten_entries_of_netcdf3_are_nan(tmp_path):
    with netcdf_file(tmp_path / "x.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("v", "i2", ("x", "x"))[:] = [[1, -32767], [3, 4]]
    assert_array_equal(values(tmp_path / "x.nc"), [[1, NAN], [3, 4]])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("inside", ["", "g.zarr", "g.zarr/deep/x"])
def test_a_zipped_zarr_folder(tmp_path, version, inside):
    group = zarr.open_group(tmp_path / "top/g.zarr", mode="w", zarr_format=version)
    group.create_array("deep/x", data=X, chunks=(2, 4))
    path = shutil.make_archive(tmp_path / "x [1]", "zip", tmp_path / "top" / inside)
    assert_array_equal(values(path), X)


def test_a_zip_store_on_workers_and_behind_a_url(tmp_path, client):
    path = tmp_path / "x.zarr.zip"
    with zarr.storage.ZipStore(path, mode="w") as store:
        group = zarr.create_group(store)
        group.create_array("a", data=X, chunks=(2, 4))
        group.create_array("b", data=-X)
    A = mp.load(f"{path}:b", chunks=3)
    assert_array_equal(A.compute(), -X)
    url = f"memory://{tmp_path.name}/x.zip"
    fsspec.filesystem("memory").pipe_file(url, path.read_bytes())
    assert_array_equal(mp.load(url, name="a").compute(scheduler="sync"), X)
    fsspec.filesystem("memory").rm(url)
    path.write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="changed on disk since it was opened"):
        (A + A).compute()


def test_an_archive_of_two_zarr_arrays(tmp_path):
    zarr.create_array(tmp_path / "top/a.zarr", data=X)
    zarr.create_array(tmp_path / "top/b.zarr", data=-X)
    path = shutil.make_archive(tmp_path / "x", "zip", tmp_path / "top")
    with pytest.raises(ValueError, match=r"FILE:NAME from 'a\.zarr' \(5, 7\), 'b\.zarr'"):
        mp.load(path)
    assert_array_equal(values(path, name="b.zarr"), -X)


def test_a_zipped_store_names_a_url_that_loads(tmp_path):
    mp.save(tmp_path / "top/K.zarr", X)
    with pytest.raises(ValueError, match="zipped dask_gemm_mp store") as caught:
        mp.load(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "top"))
    assert_array_equal(values(str(caught.value).split("'")[1]), X)


@pytest.fixture
def bed(tmp_path):
    """Six samples at three variants."""
    (tmp_path / "g.1.bed").write_bytes(bytes.fromhex("6c1b01 dc0f e70f 6b01"))
    (tmp_path / "g.1.fam").write_text("".join(f"f {n} 0 0 1 -9\r\n" for n in range(6)) + "\r\n")
    (tmp_path / "g.1.bim").write_text("\n".join(f"1\trs{n}\t0\t{n}\tG\tA" for n in range(3)))
    return tmp_path / "g.1.bed"


@pytest.mark.parametrize("chunks", [1, 3, (5, 2), -1])
def test_plink(bed, chunks):
    by_variant = [[2, 0, NAN, 0, 0, 0], [0, NAN, 1, 0, 0, 0], [0, 1, 1, NAN, NAN, 2]]
    assert_array_equal(mp.load(bed, chunks).compute(), np.transpose(by_variant), strict=True)


def test_plink_needs_its_own_tables(bed):
    bed.with_suffix(".bim").write_text("1 rs1 0 1 G A\n")
    with pytest.raises(ValueError, match="6 samples and 1 variants"):
        mp.load(bed)
    bed.with_suffix(".fam").unlink()
    with pytest.raises(ValueError, match=r"PLINK.*g\.1\.fam"):
        mp.load(bed)
