"""A signed URL keeps its query at the end."""

from dask_gemm_mp.storage.fs import Location


def test_a_child_goes_before_the_query():
    child = Location("https://host/A.zarr?sig=a/b", False, {}) / "zarr.json"
    assert child.path == "https://host/A.zarr/zarr.json?sig=a/b"
