"""The products of many tiles, some held as factors, as thin terms.

`cores` gives a small piece for each product. Here the pieces of one tile are multiplied out, side
by side, into two thin matrices in float64 and two in float32.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import methodcaller

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.lowrank.cores import Cores, InnerTile, Piece
from dask_gemm_mp.lowrank.implicit import Implicit, Thin
from dask_gemm_mp.tile import parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.memory import temporary

#: The cores that are held at once, and the directions of A that made them, take about these bytes.
_BATCH_BYTES = 2**27


class ThinTerms:
    """The thin terms of Σₗ A(i,l)·B(l,j) for many tiles (i, j) of a block."""

    def __init__(self, inner_tiles: Sequence[InnerTile], log_cutoff: float) -> None:
        """Each product may drop, and may round away, terms of about 2**log_cutoff."""
        self._cores = parallel.each(lambda inner: Cores(inner, log_cutoff), inner_tiles)
        self._pieces: dict[tuple[Index, Format], list[Piece]] = {}

    def batches(self, rows: int) -> Iterator[range]:
        """Go through the tile rows in runs. The terms of a run can be taken until the next one."""
        nbytes = sum((cores.bytes_by_row() for cores in self._cores), np.zeros(rows))
        count = max(math.ceil(nbytes.sum() / _BATCH_BYTES), 1)
        numbers = np.cumsum(nbytes) * count // (nbytes.sum() + 1)
        for _, group in itertools.groupby(range(rows), numbers.__getitem__):
            own = list(group)
            run = range(own[0], own[-1] + 1)
            self._pieces = defaultdict(list)
            for placed in parallel.each(methodcaller("cut", run), self._cores):
                for at, fmt, piece in placed:
                    self._pieces[at, fmt].append(piece)
            yield run

    def take(self, at: Index, shape: tuple[int, int], negated: bool = False) -> Implicit:
        """Give the sum for one tile. It is valid until this thread takes the next."""
        terms = []
        guess = 0
        for fmt in FLOAT64, FLOAT32:
            if pieces := self._pieces.pop((at, fmt), None):
                terms.append(_fold(pieces, shape, fmt))
                guess = max(guess, *map(_guess_rank, pieces))
        if negated:
            for _, y in terms:
                y *= -1
        return Implicit(shape, terms, guess)


def _guess_rank(piece: Piece) -> int:
    """A dense tile keeps the rank of its partner. The core of two factored ones has far less."""
    kept, _, other, _ = piece
    return len(kept) if other is None else len(kept) // 2


def _fold(pieces: Sequence[Piece], shape: tuple[int, int], fmt: Format) -> Thin:
    """Make one thin term of all `pieces`, in this thread's buffers."""
    width = sum(len(piece[0]) for piece in pieces)
    like = pieces[0][0]
    x = temporary(f"x in {fmt.name}", like, fmt.dtype, (width, shape[0]))
    y = temporary(f"y in {fmt.name}", like, fmt.dtype, (width, shape[1]))
    matmul = library().matmul
    start = 0
    multiplications = 0
    with meter.timed("kernel", fmt.name):
        for kept, core, other, is_of_b in pieces:
            rows = slice(start, start + len(kept))
            start = rows.stop
            copied, folded = (y, x) if is_of_b else (x, y)
            copied[rows] = kept
            if other is None:
                folded[rows] = core
            else:
                matmul(core, other, out=folded[rows])
                multiplications += len(core) * other.size
    meter.count("flops", fmt.name, 2 * multiplications)
    meter.count("ranks", "directions", width)
    return x, y
