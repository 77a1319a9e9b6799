"""A file as a source of tiles, with int8 for the integers that fit it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise, product

import dask
import numpy as np

from dask_gemm_mp.backend.integers import LARGEST_EXACT, largest_integer
from dask_gemm_mp.matrix.integer_formats import Range, format_for_bound
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.storage.readers import MatrixFile
from dask_gemm_mp.tile.formats import INT8, exact_format
from dask_gemm_mp.tile.maps import Chunks

#: A file is read in advance only if this many of its first rows and columns fit int8.
_CORNER = 256
_MOST_TASKS = 1024

#: The rows and the columns of a tile.
_Place = tuple[slice, slice]


def make_source(file: MatrixFile, chunks: Chunks, has_precision: bool) -> Source:
    """Describe `file`. If only its values can tell that it fits int8, this reads it once.

    A product is planned before its tiles are read, and needs to know which of them are int8.
    """
    fmt = exact_format(file.dtype, narrow=has_precision)
    bound = largest_integer(file.dtype)
    source = Source("load", file.token, fmt, file, largest_integer=bound)
    if has_precision or not _may_fit_int8(file):
        return source
    found = _survey(file, chunks)
    ranges = [each for each in found if each is not None]
    fits = [each.fits_int8 for each in ranges]
    # A matrix that has a missing entry is not a matrix of integers, in any of its tiles.
    if len(ranges) < len(found) or (file.masks_integers and not all(fits)):
        return source
    wide = format_for_bound(bound or LARGEST_EXACT)
    codes = np.where(fits, INT8.code, wide.code).astype(np.uint8).reshape(len(chunks[0]), -1)
    largest = min(max(each.largest for each in ranges), LARGEST_EXACT)
    return replace(source, data=file.read_integers, largest_integer=largest, integer_codes=codes)


def _may_fit_int8(file: MatrixFile) -> bool:
    """Whether the file holds integers that its dtype does not show to fit, and its first do."""
    is_wider = file.dtype.kind in "iu" and file.dtype != np.int8
    if not (is_wider or file.masks_integers) or 0 in file.shape:
        return False
    [corner] = _measure(file, [(slice(_CORNER), slice(_CORNER))])
    return corner is not None and corner.fits_int8


def _survey(file: MatrixFile, chunks: Chunks) -> list[Range | None]:
    """Have the workers `_measure` all tiles, in row-major order."""
    rows, cols = ([slice(*ends) for ends in pairwise(accumulate(n, initial=0))] for n in chunks)
    places = list(product(rows, cols))
    step = -(-len(places) // _MOST_TASKS)
    shared = dask.delayed(file, traverse=False)
    measure = dask.delayed(_measure, name="survey", pure=False)
    tasks = [measure(shared, places[n : n + step]) for n in range(0, len(places), step)]
    return list(chain(*dask.compute(*tasks, scheduler=live_client() or "threads")))


def _measure(file: MatrixFile, places: Sequence[_Place]) -> list[Range | None]:
    """The range of each tile, or None for one that has a missing entry."""
    tiles = (file.read_integers(*place) for place in places)
    return [None if tile.dtype.kind == "f" else Range.of(tile) for tile in tiles]
