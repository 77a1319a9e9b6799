"""What runs on the workers: preparing panels, and the steps that compare them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dask_gemm_mp.matrix.loading import check_integers
from dask_gemm_mp.pairs.compare import Criterion, Entries, Found, Thresholds, TooManyPairs, merge
from dask_gemm_mp.pairs.rows import Rows, common_dtype, prepare, value_dtype
from dask_gemm_mp.tile import Block, DenseTile, Region
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import INT8


@dataclass(frozen=True)
class Preparation:
    """How the rows of one operand are prepared."""

    name: str
    metric: str
    dtype: np.dtype[Any]  #: The `common_dtype` of the operands.
    order: list[int] | None  #: The order to put the columns in.
    sampled: float = 0  #: The share of each panel's rows that goes into the sample.


@dataclass(frozen=True, eq=False)
class Panel:
    """Consecutive rows of an operand."""

    rows: Rows
    sample: Array  #: Some of those rows, as they were given.

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.rows) + self.sample.nbytes


def join_tiles(region: Region, dtype: np.dtype[Any], blocks: Sequence[Block]) -> Array:
    """Return the tiles of `region` among `blocks` as one array on the host."""
    block = Block.gather(region, [block.on("cpu") for block in blocks])
    has_integers = dtype.kind in "biu"
    if has_integers and all(map(_is_plain_int8, block.tiles.values())):
        values = np.zeros(region.shape, np.int8)
        for at, index in region:
            if index in block.tiles:
                values[region.packed(at)] = block.tiles[index].data
        return values
    values = np.zeros(region.shape, value_dtype(common_dtype(dtype)))
    for at, index in region:
        if index in block.tiles:
            block.tiles[index].write(values[region.packed(at)])
    return values.astype(np.int64) if has_integers else values


def _is_plain_int8(tile: object) -> bool:
    return isinstance(tile, DenseTile) and tile.format is INT8 and tile.exponent == 0


def make_panel(how: Preparation, start: int, values: Any) -> Panel:
    """Prepare the rows `values`, which are dense or sparse, and begin with row `start`."""
    if scipy.sparse.issparse(values):
        values = values.toarray()
    check_integers(values)
    if how.order is not None:
        values = values[:, how.order]
    rows = prepare(values, start, how.metric, how.dtype, how.name)
    if not how.sampled:
        return Panel(rows, np.empty((0, 0)))
    # The counts of all panels add up to the right share, however small it is.
    count = int(how.sampled * (start + len(values))) - int(how.sampled * start)
    chosen = np.random.default_rng(start).permutation(len(values))[:count]
    return Panel(rows, values[chosen])


def take_sample(panel: Panel) -> Array:
    return panel.sample


class Search(NamedTuple):
    """What all steps look for."""

    criterion: Criterion
    symmetric: bool
    most: int  #: The most pairs that the answer can have, by its shape and `top`.
    limit: int | None  #: The most pairs that a chain may hold.


@dataclass(frozen=True, eq=False)
class Findings:
    """What a chain has found so far."""

    #: Entries for different pairs. With `top`, a row may have too many in all.
    parts: tuple[Entries, ...] = ()
    thresholds: Thresholds = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(len(part.values) for part in self.parts)

    def __sizeof__(self) -> int:
        arrays = [array for part in self.parts for array in part]
        return sum(array.nbytes for array in (*arrays, *self.thresholds.values()))


def add_parts(findings: Findings, parts: Sequence[Entries], search: Search) -> Findings:
    """Add `parts` to `findings`. With `top`, merge them once they are far more than can be kept."""
    joined = Findings((*findings.parts, *parts), findings.thresholds)
    room = 2 * search.most if search.limit is None else search.limit
    if search.criterion.top is None or len(joined) <= room:
        return joined
    return Findings((merge(joined.parts, search.criterion),), findings.thresholds)


def compare_panels(
    search: Search, meetings: Sequence[tuple[int, int]], panels: Sequence[Panel], earlier: Findings
) -> Findings:
    """Run one step of a chain. Each of the `meetings` has two indices into `panels`."""
    limit = search.limit
    if limit is not None and search.criterion.top is None:
        limit -= len(earlier)
    found = Found(search.criterion, search.symmetric, limit, [earlier.thresholds])
    for i, j in meetings:
        found.compare(panels[i].rows, panels[j].rows)
    entries = found.entries()
    thresholds = {**earlier.thresholds, **found.thresholds()}
    findings = add_parts(Findings(earlier.parts, thresholds), [entries], search)
    if search.limit is not None and len(findings) > search.limit:
        raise TooManyPairs
    return findings


def finish_chain(search: Search, findings: Findings) -> Findings:
    """Drop what need not travel: the thresholds, and pairs that are not among a row's `top`."""
    if search.criterion.top is None or len(findings.parts) == 1:
        return Findings(findings.parts)
    return Findings((merge(findings.parts, search.criterion),))
