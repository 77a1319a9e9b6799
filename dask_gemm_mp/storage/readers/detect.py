"""Tell a file's format from its content, and open it with that format's reader."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO
from zipfile import ZipFile

from dask_gemm_mp.storage.errors import READABLE, UNKNOWN_FORMAT, Refusal, blame_file
from dask_gemm_mp.storage.fs import Location, split_name
from dask_gemm_mp.storage.manifest import INCOMPLETE, generations
from dask_gemm_mp.storage.readers.contents import Labels, TiledMatrix, WholeMatrix
from dask_gemm_mp.storage.readers.decoding import read_text
from dask_gemm_mp.storage.readers.delimited import open_table
from dask_gemm_mp.storage.readers.hdf5 import open_hdf5
from dask_gemm_mp.storage.readers.matlab import open_matlab
from dask_gemm_mp.storage.readers.matrix_file import MatrixFile
from dask_gemm_mp.storage.readers.matrix_market import open_matrix_market
from dask_gemm_mp.storage.readers.netcdf3 import open_netcdf3
from dask_gemm_mp.storage.readers.npy import open_npy, open_npz
from dask_gemm_mp.storage.readers.plink import open_plink
from dask_gemm_mp.storage.readers.safetensors import open_safetensors
from dask_gemm_mp.storage.readers.zarr import list_nodes, metadata_file, open_zarr, open_zipped_zarr
from dask_gemm_mp.storage.stamps import settle

#: A reader takes a file and a matrix's name. Tables are not listed, as they also take `Labels`.
_READERS: dict[str, Callable[[Location, str | None], TiledMatrix | WholeMatrix]] = {
    "Zarr": open_zarr,
    "zipped Zarr": open_zipped_zarr,
    "NetCDF-3": open_netcdf3,
    "PLINK": open_plink,
    "npy": open_npy,
    "npz": open_npz,
    "HDF5": open_hdf5,
    "MATLAB 7.3": open_hdf5,
    "MATLAB": open_matlab,
    "safetensors": open_safetensors,
    "Matrix Market": open_matrix_market,
}
#: Regular expressions for the first bytes of each binary format.
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK(\x03\x04|\x05\x06)",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "NetCDF-3": rb"CDF[\x01\x02]",
    "MATLAB 7.3": rb"MATLAB 7\.3 MAT-file",
    "safetensors": rb'.{7}\x00\{\s*["}]',
    # Version 5 ends its header in a mark. Version 4 has none, and starts with a variable's type,
    # shape, complex flag, name length and name. Both come in either byte order.
    "MATLAB": rb".{124}(\x00\x01IM|\x01\x00MI)"
    rb"|[\x00-\x34]\0{3}.{8}[\0\x01]\0{3}[\x02-\x40]\0{3}[A-Za-z]"
    rb"|\0\0[\x03\x04].{9}\0{3}[\0\x01]\0{3}[\x02-\x40][A-Za-z]",
    "PLINK": rb"\x6c\x1b\x01",
}
#: Formats that are known and not read: the signature, the name and the remedy.
_UNREAD = [
    (rb"CDF\x05", "NetCDF's CDF-5", "convert it with: nccopy -k nc4 OLD NEW"),
    (rb"\x0e\x03\x13\x01", "HDF4", "convert it with h4toh5"),
    (rb"\x6c\x1b\x00", "PLINK's .bed by samples", "convert it with plink --make-bed"),
    (rb"\x6c\x1b[\x02-\x21]", "PLINK 2's .pgen", "convert it with plink2 --make-bed"),
    (rb"PAR1\x15", "Parquet", "pass pandas.read_parquet's result to mp.asarray"),
    (rb"ARROW1\0", "Arrow", "pass pandas.read_feather's result to mp.asarray"),
    (rb"SIMPLE  = {20}[TF]", "FITS", "pass astropy.io.fits.getdata's result to mp.asarray"),
]
#: The format is told from this many bytes, or characters, at the start of a file.
_HEAD = 4096
#: This many bytes are inflated and decoded to get those characters.
_TEXT_SAMPLE = 2**20
# Control characters, or no ASCII at all, show binary data. Markup, JSON and a Git LFS pointer are
# text, but a number in them could pass for a small table under its titles.
_NO_TABLE = re.compile(
    r"[\x00-\x08\x0e-\x19]|\A[^\s -~]+\Z"
    r'|\A\s*(<(!DOCTYPE|!doctype|html|\?xml)|\{\s*"|\[\s*[\[{]|version https://git-lfs)'
)


def open_matrix(
    path: str | os.PathLike[str],
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    labels: Labels | None = None,
) -> MatrixFile:
    """Open the matrix in a file that is not a store. The arguments are those of `load`."""
    location, suffix = split_name(os.fspath(path), storage_options)
    with blame_file(location.path):
        if name is not None and suffix not in (None, name):
            raise Refusal(f"both {suffix!r} and {name!r} are asked for; give one name")
        if name is None:
            name = suffix
        metadata = metadata_file(location)
        if metadata is None:
            _refuse_folder(location)
        watched = location if metadata is None else metadata
        # The stamp comes first, so that a change while the header is read is noticed.
        stamp = watched.stamp()
        if watched.is_local:
            settle(watched.path)
        kind = "Zarr" if metadata else _detect(location, stamp.size)
        contents: TiledMatrix | WholeMatrix
        if kind == "CSV":
            contents = open_table(location, name, labels=labels or Labels())
        else:
            contents = _READERS[kind](location, name)
        return MatrixFile(location.path, kind, contents, watched=(watched, stamp))


def _refuse_folder(location: Location) -> None:
    """Refuse a folder that has no Zarr metadata. An unfinished save leaves one like that."""
    if not location.is_directory():
        return
    if generations(location):
        raise Refusal(INCOMPLETE)
    raise Refusal(f"this is a folder without Zarr metadata; name a file that is {READABLE}")


def _detect_archive(file: BinaryIO) -> str:
    with ZipFile(file) as archive:
        return "zipped Zarr" if list_nodes(archive.namelist()) else "npz"


def _detect(location: Location, size: int) -> str:
    return _detect_binary(location, size) or _detect_text(location)


def _detect_binary(location: Location, size: int) -> str | None:
    with location.open(scattered=True) as file:
        head = file.read(_HEAD)
        for kind, signature in _SIGNATURES.items():
            if re.match(signature, head, re.S):
                return _detect_archive(file) if kind == "npz" else kind
        for signature, kind, remedy in _UNREAD:
            if re.match(signature, head):
                raise Refusal(f"the format is {kind}, which is not read; {remedy}")
        # HDF5 may start after a user block, whose size is a power of two. Those past 1 MiB are
        # not worth a remote request each.
        for offset in (2**power for power in range(9, 21) if 2**power < size):
            file.seek(offset)
            if file.read(len(_SIGNATURES["HDF5"])) == _SIGNATURES["HDF5"]:
                return "HDF5"
    return None


def _detect_text(location: Location) -> str:
    # Only a sample is decoded, so that a large file of another format is never read whole.
    with read_text(location, _TEXT_SAMPLE) as sample:
        sample.reconfigure(errors="replace")
        text = sample.read(_HEAD)
    if not text:
        raise Refusal("the file is empty; copy or write it again")
    if _NO_TABLE.search(text):
        raise Refusal(UNKNOWN_FORMAT)
    return "Matrix Market" if re.match(r"\s*%%?MatrixMarket", text, re.I) else "CSV"
