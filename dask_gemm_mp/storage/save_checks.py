"""What `save` refuses to write: labels that it would drop, and names of other formats."""

import math
import os
from typing import Any

from dask_gemm_mp.array.labels import Labels, is_count, labels_of
from dask_gemm_mp.storage.fs import Location

#: How to write each format that `save` does not, by the extensions that stand for it.
_WRITERS = {
    ".nc .nc3 .nc4 .cdf .netcdf": "xarray's to_netcdf",
    ".h5 .hdf .hdf5 .he5": "dask.array.to_hdf5",
    ".h5ad": "AnnData's write_h5ad",
    ".mat": "scipy.io.savemat",
    ".mtx .mm": "scipy.io.mmwrite",
    ".npz": "numpy.savez",
    ".csv .tsv .tab .txt": "numpy.savetxt",
    ".bin .raw .dat": "NumPy's tofile",
    ".safetensors": "safetensors.numpy.save_file",
    ".pt .pth": "torch.save",
    ".pkl .pickle .joblib": "pickle or joblib",
    ".parquet .pq": "pandas' to_parquet",
    ".feather .arrow": "pandas' to_feather",
    ".xls .xlsx .ods": "pandas' to_excel",
    ".json": "pandas' to_json",
    ".bed .fits .grib .rds .png .tif .tiff": "that format's library",
    ".zip .tar .tgz .gz .bz2 .xz .zst": "an archiver, once the matrix is saved",
}


def check_extension(location: Location) -> None:
    """Refuse to make a Zarr folder under a name that promises another format."""
    name = location.split_chain()[0]
    extension = os.path.splitext(name.rstrip("/"))[1].lower()
    for extensions, writer in _WRITERS.items():
        if extension in extensions.split() and not location.is_directory():
            raise ValueError(
                f"save does not write {extension} files, such as {location.path}; "
                f"end the name in .zarr or .npy, or use {writer}"
            )


def check_unlabelled(array: Any) -> None:
    """Refuse an array of xarray or a data frame whose labels say more than positions do."""
    kind = type(array)
    is_xarray = hasattr(kind, "to_netcdf")
    is_dataset = hasattr(kind, "data_vars")
    if is_xarray and (array.coords or is_dataset):
        raise ValueError(
            f"save would drop the labels of this {kind.__name__}; keep them with its to_zarr or "
            "to_netcdf, or pass a DataArray's .data to save the values alone"
        )
    if hasattr(kind, "columns") and not all(map(_counts_from_zero, _list_axes(array))):
        raise ValueError(
            f"save would drop the labels of this {kind.__name__}; keep them with its to_parquet "
            "or to_csv, or pass its .values or .to_numpy() to save the values alone"
        )


def storable_labels(array: Any) -> Labels:
    """The labels by which products pair an array's rows and columns, if JSON can hold them."""
    labels = tuple(None if x is None or is_count(x) else tuple(x) for x in labels_of(array))
    _check_storable(labels)
    return labels


def _check_storable(label: Any) -> None:
    if isinstance(label, tuple):
        for part in label:
            _check_storable(part)
    elif not _is_json_scalar(label):
        raise ValueError(
            f"a store cannot hold the label {label!r}; make the labels text or numbers, or drop "
            "them with .to_numpy(), or with .to_dask() for a MixedArray"
        )


def _is_json_scalar(label: Any) -> bool:
    if isinstance(label, float):
        return math.isfinite(label)
    return isinstance(label, str | int | None)


def _list_axes(frame: Any) -> list[Any]:
    # Only pandas has its index at hand. That of a Dask frame would have to be computed.
    return [frame.columns, frame.index] if hasattr(frame, "to_xarray") else [frame.columns]


def _counts_from_zero(labels: Any) -> bool:
    return list(labels) == list(range(len(labels)))
