"""The tasks that compute some pairs straight from the data, where their sums cancel.

That is so where a variable's mean over the shared observations is far from its overall mean, or
where it is constant over them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.statistics.result_tasks import TO_REDO, Statistic
from dask_gemm_mp.statistics.strips import read_tile
from dask_gemm_mp.statistics.variables import FLOAT_BITS, Variables
from dask_gemm_mp.tile import Block, DenseTile, devices, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats

#: The rows and the columns of some entries of the result, in an array of shape (2, entries).
Pairs = NDArray[np.intp]

#: The pairs are taken in batches of about this many entries of the data, which stay in the cache.
_BATCH_ENTRIES = 2**15


class Moments(NamedTuple):
    """The statistics of some pairs over some observations. A leading axis of 2 is for x and y."""

    number: Floats
    origins: Floats  #: A shared entry of each variable.
    means: Floats  #: The means less the `origins`.
    squares: Floats  #: The centred sums of squares.
    products: Floats  #: The centred sum of products.


def find_pairs(block: Block) -> Pairs:
    """List the marked entries of a block of the result that are not below the diagonal."""
    found = [np.empty((2, 0), np.intp)]
    for at, index in block.region:
        if index[0] <= index[1] and (marked := read_tile(block, at) == TO_REDO).any():
            rows, cols = block.region.placed(at)
            i, j = np.nonzero(marked)
            pairs = np.stack([i + rows.start, j + cols.start])
            found.append(pairs[:, pairs[0] <= pairs[1]])
    return join_pairs(found)


def join_pairs(parts: Sequence[Pairs]) -> Pairs:
    return np.concatenate(parts, axis=1)


def add_observations(
    earlier: Moments | None,
    pairs: Pairs,
    variables: Variables,
    rows: Sequence[NDArray[np.intp]],
    readers: Sequence[Callable[[], Block]],
) -> Moments | None:
    """Add a block column of the data to the `earlier` moments.

    `readers` give its blocks, which hold the variables `rows`. Only those that are needed are read.
    """
    if not pairs.size:
        return None
    wanted, places = np.unique(pairs, return_inverse=True)
    data = None
    for own, read in zip(rows, readers, strict=True):
        if (is_wanted := np.isin(own, wanted)).any():
            values = _take_rows(read(), is_wanted)
            if data is None:
                data = np.empty((len(wanted), values.shape[1]))
            data[np.searchsorted(wanted, own[is_wanted])] = values
    assert data is not None
    if not data.size:
        return earlier
    np.ldexp(data, _find_exponents(variables)[wanted, None], out=data)
    step = max(_BATCH_ENTRIES // data.shape[1], 1)
    batches = np.split(places.reshape(pairs.shape), range(step, pairs.shape[1], step), axis=1)
    parts = parallel.each(lambda batch: _measure(data[batch]), batches)
    found = Moments(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))
    return merge(earlier, found)


def _find_exponents(variables: Variables) -> NDArray[np.int32]:
    """Return the powers of two that keep each variable's squares in range."""
    # The entries are not centred here, so a constant variable may be of any size.
    _, magnitude = np.frexp(variables.shift)
    exponents: NDArray[np.int32] = np.minimum(variables.exponent, FLOAT_BITS + 64 - magnitude)
    return exponents


def _take_rows(block: Block, is_wanted: NDArray[np.bool_]) -> Floats:
    height, width = block.region.numblocks
    wanted = [is_wanted[block.region.rows.packed(i)] for i in range(height)]
    return np.block(
        [[read_tile(block, (i, j))[wanted[i]] for j in range(width)] for i in range(height)]
    )


def _measure(xy: Floats) -> Moments:
    """Take the moments of an array of shape (2, pairs, observations), which is overwritten."""
    shared = np.isfinite(xy[0]) & np.isfinite(xy[1])
    number = shared.sum(1, dtype=np.float64)
    first = xy[:, np.arange(len(shared)), shared.argmax(1)]
    origins = np.where(number > 0, first, 0)
    xy -= origins[..., None]
    np.copyto(xy, 0, where=~shared)
    means = xy.sum(2) / np.maximum(number, 1)
    xy -= means[..., None]
    xy *= shared
    return Moments(number, origins, means, np.vecdot(xy, xy), np.vecdot(xy[0], xy[1]))


def merge(a: Moments | None, b: Moments | None) -> Moments | None:
    """Join the moments of different observations, by the formulas of Chan, Golub and LeVeque."""
    if a is None or b is None:
        return a or b
    number = a.number + b.number
    origins = np.where(a.number > 0, a.origins, b.origins)
    apart = (b.origins - origins) + (b.means - a.means)
    share = b.number / np.maximum(number, 1)
    weight = a.number * share
    squares = a.squares + b.squares + weight * apart * apart
    products = a.products + b.products + weight * apart[0] * apart[1]
    return Moments(number, origins, a.means + share * apart, squares, products)


def finish_pairs(
    moments: Moments | None, pairs: Pairs, statistic: Statistic, variables: Variables
) -> Floats:
    """Return the statistic of each pair."""
    if moments is None:
        return np.empty(0)
    if statistic.ddof is None:
        norms = np.sqrt(moments.squares).prod(0)
        return np.where(norms > 0, moments.products / norms, np.nan).clip(-1, 1)
    scaled = moments.products / (moments.number - statistic.ddof)
    values: Floats = np.ldexp(scaled, -_find_exponents(variables)[pairs].sum(0))
    return values


def patch_block(block: Block, pairs: Pairs, values: Floats) -> Block:
    """Put the `values` of `pairs`, and of their mirror images, in a block of the result."""
    region = block.region
    i, j = join_pairs([pairs, pairs[::-1]])
    is_here = np.isin(i, region.rows.entries()) & np.isin(j, region.cols.entries())
    if not is_here.any():
        return block
    i, j, values = i[is_here], j[is_here], np.tile(values, 2)[is_here]

    def make(at: Index, _: Index) -> DenseTile:
        rows, cols = region.placed(at)
        inside = (rows.start <= i) & (i < rows.stop) & (cols.start <= j) & (j < cols.stop)
        tile = block.values(at, np.float64)
        tile[i[inside] - rows.start, j[inside] - cols.start] = values[inside]
        return DenseTile.of(tile).on(devices.current.get())

    return Block.build(region, block.dense_codes, make)
