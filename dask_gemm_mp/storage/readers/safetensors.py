"""The safetensors format: a length, a JSON header, and raw tensors.

The library's NumPy interface gives no float8 tensors and reads only local files, so the header is
parsed here.
"""

import json
from typing import Any

import ml_dtypes
import numpy as np

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import ArrayInfo, TiledMatrix, pick_matrix
from dask_gemm_mp.storage.readers.raw import RawMatrix

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # This limit is the format's own.
_DTYPES: dict[str, Any] = {
    "BOOL": "?",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": "<c8",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}


def open_safetensors(location: Location, name: str | None) -> TiledMatrix:
    tensors, start = _read_header(location)
    entries = {
        key: ArrayInfo(tuple(tensor["shape"]), np.dtype(_DTYPES.get(tensor["dtype"], "V1")))
        for key, tensor in tensors.items()
    }
    name = pick_matrix(entries, name)
    tensor = tensors[name]
    entry = entries[name]
    if tensor["dtype"] not in _DTYPES:
        raise Refusal(f"{name!r} has the unsupported type {tensor['dtype']}; save it as float32")
    begin, end = tensor["data_offsets"]
    layout = RawMatrix(start + begin, entry.check(name), entry.dtype)
    if begin < 0 or end - begin != layout.nbytes:
        raise Refusal(
            f"the header claims the shape {layout.shape} for {name!r}, which does not match its "
            f"bytes {begin} to {end}; write the file again"
        )
    return layout.in_file(location, name)


def _read_header(location: Location) -> tuple[dict[str, Any], int]:
    """The description of each tensor by name, and the offset at which their data start."""
    size = location.stamp().size
    with location.open(scattered=True) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
            raise Refusal(
                f"the header claims to be {length} bytes long, in a file of {size}; "
                "the file is truncated or damaged, so copy or write it again"
            )
        tensors = json.loads(file.read(length))
    tensors.pop("__metadata__", None)
    return tensors, _LENGTH_BYTES + length
