"""The products that ``bench`` times: their formats, sizes, tiles and workers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.display import legend
from dask_gemm_mp.product.operands import MOST_TILE_PRODUCTS
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import parse_format
from dask_gemm_mp.tile.placement import Grid, fit_grid

#: The products whose times make up the ideal of a mix, by the format that each runs in.
PURE = {"float64": "100D:0S", "float32": "0D:100S"}
BASELINE = PURE["float64"]

#: By default, tiles are made small enough that each format's share is this near to the mix.
_SHARE_TOLERANCE = 0.02

#: A mix, or a ``tol`` for float64 operands.
Arithmetic = str | float
#: The names of the workers on each node.
Nodes = Sequence[Sequence[Hashable]]


class Percent(NamedTuple):
    """A size, as the share of the workers' memory that the matrices fill."""

    value: float


def parse_size(text: str) -> int | Percent:
    try:
        if text.endswith("%") and 0 < float(text[:-1]) <= 100:
            return Percent(float(text[:-1]))
        if int(text) > 0:
            return int(text)
    except ValueError:
        pass
    raise ValueError(
        f"{text!r} is neither a positive integer nor a share of memory up to 100%, such as 40%"
    )


class Case(NamedTuple):
    """One product of square matrices."""

    arithmetic: Arithmetic
    size: int
    chunks: int
    workers: tuple[Hashable, ...]
    nodes: int
    asked_grid: Grid | None

    @property
    def tol(self) -> float | None:
        return None if isinstance(self.arithmetic, str) else self.arithmetic

    @property
    def label(self) -> str:
        return f"tol={self.tol:g}" if self.tol else str(self.arithmetic)

    @property
    def tiles(self) -> int:
        """The number of tiles along a side."""
        return math.ceil(self.size / self.chunks)

    @property
    def grid(self) -> Grid:
        return self.asked_grid or fit_grid(len(self.workers), (self.tiles, self.tiles))


@dataclass(frozen=True)
class Study:
    """What the options ask for, apart from the sizes."""

    asked: tuple[Arithmetic, ...]
    chunks: int | None = None
    device: str = "auto"
    grid: Grid | None = None
    scaling: str | None = None
    with_c: bool = False
    repeat: int | None = None

    @property
    def timed(self) -> list[Arithmetic]:
        """What is asked for and, unless workers are compared, the pure products to compare with."""
        if self.scaling:
            return list(self.asked)
        needs_both = any(mix != BASELINE and has_ideal(mix) for mix in self.asked)
        return list(dict.fromkeys([BASELINE, *self.asked, *(PURE.values() if needs_both else ())]))

    @property
    def matrices(self) -> int:
        """The number that the workers hold: A, B, perhaps C, and the result."""
        return 3 + self.with_c

    def cases(self, size: int | Percent, nodes: Nodes, memory: int | None) -> list[Case]:
        """The products for one ``--size``, on workers that have `memory` bytes each."""
        # The fullest nodes come first, so that a step spans as few as it can.
        nodes = sorted(nodes, key=len, reverse=True)
        places = [(name, node) for node, names in enumerate(nodes) for name in names]
        counts = self._counts(len(places), len(nodes[0]))
        if isinstance(size, Percent):
            size = self._filling(size, memory and memory * counts[0])
        side = self.chunks or self._default_side(size, counts[-1])
        cases = []
        for count in counts:
            n, chunks = self._grown(size, side, count) if self.scaling == "weak" else (size, side)
            if math.ceil(n / chunks) ** 3 > MOST_TILE_PRODUCTS:
                raise ValueError(f"n = {n} makes too many tiles of {chunks}; give larger --chunks")
            names, spanned = zip(*places[:count], strict=True)
            where = names, len(set(spanned)), self.grid if count == counts[-1] else None
            cases += [Case(arithmetic, n, chunks, *where) for arithmetic in self.timed]
        return cases

    def _counts(self, available: int, on_one_node: int) -> list[int]:
        """The numbers of workers to run on."""
        most = math.prod(self.grid) if self.grid else available
        if self.grid and most > available:
            grid = "x".join(map(str, self.grid))
            raise ValueError(f"--grid {grid} needs {most} workers, and there are {available}")
        if not self.scaling:
            return [most]
        if most < 2:
            raise ValueError("--scaling needs at least 2 workers, and has 1 to run on")
        steps = {on_one_node, most, *(4**power for power in range(most.bit_length()))}
        return sorted(count for count in steps if count <= most)

    def _filling(self, share: Percent, memory: int | None) -> int:
        """The size at which the matrices fill a `share` of `memory`, in the widest mix."""
        if not memory:
            raise ValueError(f"--size {share.value:g}% needs workers that have a memory limit")
        entry = self.matrices * max(map(bytes_per_entry, self.timed))
        return self._in_whole_tiles(max(1, math.isqrt(int(share.value / 100 * memory / entry))))

    def _default_side(self, size: int, workers: int) -> int:
        side = chunks_for(size, [mix for mix in self.asked if isinstance(mix, str)])
        if self.scaling == "weak":
            return side
        # Each row and column of the largest grid needs a tile.
        return min(side, max(1, size // max(self.grid or fit_grid(workers, (size, size)))))

    def _grown(self, size: int, side: int, workers: int) -> tuple[int, int]:
        """The size and tiles with which each of `workers` holds what one holds at `size`."""
        n = math.isqrt(size**2 * workers)
        if math.isqrt(workers) ** 2 == workers:
            return n, side
        return self._in_whole_tiles(n), self.chunks or self._default_side(n, workers)

    def _in_whole_tiles(self, size: int) -> int:
        """`size` without a last, partial tile of ``--chunks``, if that takes under an eighth."""
        return size - size % self.chunks if self.chunks and size >= 8 * self.chunks else size


def shares(arithmetic: Arithmetic) -> Mapping[str, float]:
    """The share of the operands' tiles that is asked for in each format."""
    codes = maps.resolve(arithmetic if isinstance(arithmetic, str) else BASELINE, (100, 10))
    return {name: n / codes.size for name, n in legend.tile_counts(codes).items()}


def bytes_per_entry(arithmetic: Arithmetic) -> float:
    return sum(parse_format(name).itemsize * share for name, share in shares(arithmetic).items())


def has_ideal(arithmetic: Arithmetic) -> bool:
    return isinstance(arithmetic, str) and shares(arithmetic).keys() <= PURE.keys()


def chunks_for(size: int, mixes: Sequence[str]) -> int:
    """The default side of a tile, halved until whole tiles can make up each of `mixes`."""

    def fits(mix: str, side: int) -> bool:
        asked, got = shares(mix), standard_normal((size, size), side, mix).precision.shares
        return all(
            name in got and abs(got[name] - share) <= _SHARE_TOLERANCE
            for name, share in asked.items()
        )

    side = standard_normal((size, size)).chunksize[0]
    while side > 1 and not all(fits(mix, side) for mix in mixes):
        side = math.ceil(side / 2)
    return side
