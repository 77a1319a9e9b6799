"""NumPy's .npy files and .npz archives, and the sparse matrices that SciPy saves as .npz."""

import math
import struct
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from numpy.lib import format as npy_format
from numpy.typing import NDArray
from scipy import sparse

from dask_gemm_mp.storage.errors import UNKNOWN_FORMAT, Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import (
    UNTYPED,
    ArrayInfo,
    TiledMatrix,
    WholeMatrix,
    pick_matrix,
    refuse_name,
    to_checked_csr,
)
from dask_gemm_mp.storage.readers.raw import LOCAL_BUFFER, RawMatrix

_SPARSE_MEMBERS = {"format", "shape", "data"}
# No data shrinks by more than this factor, which bounds what a member can hold.
_BEST_RATIO = {ZIP_STORED: 1, ZIP_DEFLATED: 1032}
# A zip member's header ends in the lengths of the two fields that lie between it and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _NpyHeader(NamedTuple):
    """What the first `length` bytes of an .npy file say of its array."""

    array: ArrayInfo
    column_major: bool
    length: int

    def layout(self, name: str | None = None) -> RawMatrix:
        return RawMatrix(self.length, self.array.check(name), self.array.dtype, self.column_major)


def _read_header(file: IO[bytes]) -> _NpyHeader:
    major, minor = npy_format.read_magic(file)
    if major not in (1, 2, 3):
        raise Refusal(f"npy version {major}.{minor} is unknown; save it again with numpy.save")
    # Version 3 differs from 2 only in how it encodes the names of fields.
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    try:
        shape, column_major, dtype = read(file)
    except ValueError as error:
        # NumPy writes float8_e5m2 as a float of one byte, which it cannot read back.
        if str(error).endswith("f1'"):
            raise Refusal(f"it holds {UNTYPED}") from None
        raise
    return _NpyHeader(ArrayInfo(shape, dtype), column_major, file.tell())


def open_npy(location: Location, name: str | None) -> TiledMatrix:
    refuse_name(name)
    with location.open(scattered=True) as file:
        return _read_header(file).layout().in_file(location)


def open_npz(location: Location, name: str | None) -> TiledMatrix | WholeMatrix:
    with location.open() as file, ZipFile(file) as archive:
        members = _list_members(archive)
        headers = {key: _read_member_header(archive, member) for key, member in members.items()}
        archive_size = location.stamp().size
        if headers.keys() >= _SPARSE_MEMBERS and headers["format"].array.dtype.kind in "SU":
            refuse_name(name)
            for key, header in headers.items():
                _check_member_size(header, members[key], archive_size)
                if header.array.dtype.hasobject:
                    header.array.check(key)  # This raises, and names the pickled member.
            file.seek(0)
            return WholeMatrix(to_checked_csr(sparse.load_npz(file)))

        name = pick_matrix({key: header.array for key, header in headers.items()}, name)
        member = members[name]
        layout = headers[name].layout(name)
        _check_member_size(headers[name], member, archive_size)
        if member.compress_type != ZIP_STORED:
            read = partial(_read_compressed, location, member.filename, layout)
            return TiledMatrix(layout.shape, layout.dtype, read, name)
        # An uncompressed member is a plain .npy file inside the archive.
        offset = _find_member_start(file, member) + layout.offset
        return replace(layout, offset=offset).in_file(location, name)


def _find_member_start(file: IO[bytes], member: ZipInfo) -> int:
    file.seek(member.header_offset)
    name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)


def _list_members(archive: ZipFile) -> dict[str, ZipInfo]:
    members = {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }
    if not members:
        raise Refusal(UNKNOWN_FORMAT)
    return members


def _read_member_header(archive: ZipFile, member: ZipInfo) -> _NpyHeader:
    if member.flag_bits & 1:
        raise Refusal("the archive is encrypted; unzip it")
    with archive.open(member) as stream:
        return _read_header(stream)


def _check_member_size(header: _NpyHeader, member: ZipInfo, archive_size: int) -> None:
    """Refuse a header that claims more bytes than its member can hold."""
    # The sizes in the archive's directory may be wrong too, so the file's own size caps them.
    packed = min(member.compress_size, archive_size)
    held = min(member.file_size, packed * _BEST_RATIO.get(member.compress_type, member.file_size))
    shape, dtype = header.array
    if not dtype.hasobject and header.length + math.prod(shape) * dtype.itemsize > held:
        raise Refusal(
            f"the header of {member.filename!r} claims {dtype.name} of shape {shape}, but the "
            f"member holds at most {held} bytes; it is truncated, so copy or write it again"
        )


def _read_compressed(
    location: Location, member: str, layout: RawMatrix, rows: slice, cols: slice
) -> NDArray[Any]:
    with location.open() as file, ZipFile(file) as archive, archive.open(member) as stream:
        # The stream seeks by inflating, and short steps bound the memory that this takes.
        stream.MAX_SEEK_READ = LOCAL_BUFFER  # type: ignore[attr-defined]
        return layout.read_stream(stream, rows, cols)
