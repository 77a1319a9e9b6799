"""PLINK 1's .bed genotypes, as a matrix with a row for each sample and a column for each variant.

An entry counts the first allele of the .bim file, as `plink --recode A` does, or is NaN if missing.
"""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import TiledMatrix, TileReader, refuse_name
from dask_gemm_mp.storage.readers.raw import RawMatrix

_HEADER_BYTES = 3
_SAMPLES_PER_BYTE = 4
#: The allele count that each code of two bits stands for.
_COUNTS = np.array([2, np.nan, 1, 0])
#: The four counts in each byte, whose lowest two bits come first.
_DECODED = _COUNTS[(np.arange(256)[:, None] >> np.array([0, 2, 4, 6])) & 3]


def open_plink(location: Location, name: str | None) -> TiledMatrix:
    refuse_name(name)
    samples = _count_lines(location, ".fam")
    variants = _count_lines(location, ".bim")
    # Each variant starts a new byte.
    shape = variants, _count_bytes(samples)
    layout = RawMatrix(_HEADER_BYTES, shape, np.dtype(np.uint8))
    expected = _HEADER_BYTES + layout.nbytes
    size = location.stamp().size
    if size != expected:
        raise Refusal(
            f"the .fam and .bim files list {samples} samples and {variants} variants, which take "
            f"{expected} bytes, but this PLINK file has {size}; copy all three again"
        )
    read = partial(_read_tile, layout.in_file(location).read)
    return TiledMatrix((samples, variants), _DECODED.dtype, read, version=f"{samples} samples")


def _count_bytes(samples: int) -> int:
    return (samples + _SAMPLES_PER_BYTE - 1) // _SAMPLES_PER_BYTE


def _count_lines(bed: Location, extension: str) -> int:
    """Count the records in the file beside `bed` that has this extension."""
    first, *rest = bed.split_chain()
    table = replace(bed, path="::".join([os.path.splitext(first)[0] + extension, *rest]))
    if not table.exists():
        raise Refusal(f"a PLINK .bed file needs {table.path} for its shape; put it there")
    with table.open() as file:
        lines = (line.strip() for part in file for line in part.splitlines())
        return sum(1 for line in lines if line and not line.startswith(b"#"))


def _read_tile(read_bytes: TileReader, samples: slice, variants: slice) -> NDArray[Any]:
    first, skipped = divmod(samples.start, _SAMPLES_PER_BYTE)
    packed = read_bytes(variants, slice(first, _count_bytes(samples.stop)))
    counts = _DECODED[packed].reshape(len(packed), -1)
    return np.asarray(counts[:, skipped : skipped + samples.stop - samples.start].T)
