"""The products that ``bench`` times: their formats, sizes, tiles and workers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.display import legend
from dask_gemm_mp.product.operands import MOST_TILE_PRODUCTS
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import INT8, parse_format
from dask_gemm_mp.tile.placement import Grid, fit_grid

#: The mix that has only one format, by that format. Their times give the ideal time of other mixes.
PURE = {"float64": "100D:0S", "float32": "0D:100S"}
BASELINE = PURE["float64"]
#: The product of integers from -128 to 127. The mix "int8" would round normal values instead.
INTEGERS = "exact int8"

#: By default, tiles are made so small that each format's real share is this close to the one asked.
_SHARE_TOLERANCE = 0.02

#: A mix, `INTEGERS`, or a ``tol`` for float64 operands.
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
    #: The number of nodes that the workers are on.
    nodes: int
    asked_grid: Grid | None

    @property
    def tol(self) -> float | None:
        return None if isinstance(self.arithmetic, str) else self.arithmetic

    @property
    def mix(self) -> str | None:
        """The precision of the operands and the result, unless the product chooses its own."""
        return self.arithmetic if is_mix(self.arithmetic) else None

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
        """Everything that runs: what was asked for, and the pure products that it is compared with.

        A scaling study compares numbers of workers, so it needs no pure products.
        """
        if self.scaling:
            return list(self.asked)
        timed = [BASELINE, *self.asked]
        if any(mix != BASELINE and has_ideal(mix) for mix in self.asked):
            timed.extend(PURE.values())
        return list(dict.fromkeys(timed))

    @property
    def matrices(self) -> int:
        """The number of matrices that the workers hold: A, B, perhaps C, and the result."""
        return 4 if self.with_c else 3

    @property
    def entry_bytes(self) -> float:
        """The bytes that all matrices together take for each of n² entries, in the widest mix."""

        def count_bytes(arithmetic: Arithmetic) -> float:
            operand = bytes_per_entry(arithmetic)
            result = operand if is_mix(arithmetic) else bytes_per_entry(BASELINE)
            return (self.matrices - 1) * operand + result

        return max(map(count_bytes, self.timed))

    def make_cases(self, size: int | Percent, nodes: Nodes, memory: int | None) -> list[Case]:
        """The products for one ``--size``, on workers that have `memory` bytes each."""
        # The fullest nodes come first, so that a step uses as few nodes as it can.
        nodes = sorted(nodes, key=len, reverse=True)
        names = [name for node in nodes for name in node]
        node_numbers = [number for number, node in enumerate(nodes) for _ in node]
        counts = self._choose_worker_counts(len(names), on_one_node=len(nodes[0]))
        if isinstance(size, Percent):
            size = self._find_size_to_fill(size, memory, workers=counts[0])
        base_chunks = self.chunks or self._choose_chunks(size, counts[-1])

        cases = []
        for count in counts:
            n = size
            chunks = base_chunks
            if self.scaling == "weak":
                n, chunks = self._grow_with_workers(size, base_chunks, count)
            if math.ceil(n / chunks) ** 3 > MOST_TILE_PRODUCTS:
                raise ValueError(f"n = {n} makes too many tiles of {chunks}; give larger --chunks")
            for arithmetic in self.timed:
                case = Case(
                    arithmetic,
                    size=n,
                    chunks=chunks,
                    workers=tuple(names[:count]),
                    nodes=len(set(node_numbers[:count])),
                    asked_grid=self.grid if count == counts[-1] else None,
                )
                cases.append(case)
        return cases

    def _choose_worker_counts(self, available: int, on_one_node: int) -> list[int]:
        """The number of workers in each step, in rising order."""
        most = math.prod(self.grid) if self.grid else available
        if self.grid and most > available:
            grid = "x".join(map(str, self.grid))
            raise ValueError(f"--grid {grid} needs {most} workers, and there are {available}")
        if not self.scaling:
            return [most]
        if most < 2:
            raise ValueError("--scaling needs at least 2 workers, and has 1 to run on")
        powers_of_four = [4**power for power in range(most.bit_length())]
        counts = {on_one_node, most, *powers_of_four}
        return sorted(count for count in counts if count <= most)

    def _find_size_to_fill(self, share: Percent, memory: int | None, workers: int) -> int:
        """The size at which the matrices fill a `share` of `workers` times `memory` bytes."""
        if not memory:
            raise ValueError(f"--size {share.value:g}% needs workers that have a memory limit")
        entries = int(share.value / 100 * (memory * workers) / self.entry_bytes)
        return self._round_to_tiles(max(1, math.isqrt(entries)))

    def _choose_chunks(self, size: int, workers: int) -> int:
        """The side of a tile without ``--chunks``, for a study on up to `workers`."""
        mixes = list(filter(is_mix, self.asked))
        side = fit_chunks_to_mixes(size, mixes)
        if self.scaling == "weak":
            return side
        # Each row and column of the largest grid needs a tile.
        grid = self.grid or fit_grid(workers, (size, size))
        return min(side, max(1, size // max(grid)))

    def _grow_with_workers(self, size: int, chunks: int, workers: int) -> tuple[int, int]:
        """The size and tile side at which each of `workers` holds what one holds at `size`."""
        n = math.isqrt(size**2 * workers)
        is_square = math.isqrt(workers) ** 2 == workers
        if is_square:
            return n, chunks
        return self._round_to_tiles(n), self.chunks or self._choose_chunks(n, workers)

    def _round_to_tiles(self, size: int) -> int:
        """Round `size` down to a multiple of ``--chunks``, if it has at least eight such tiles."""
        if self.chunks and size >= 8 * self.chunks:
            return size - size % self.chunks
        return size


def is_mix(arithmetic: Arithmetic) -> TypeGuard[str]:
    return isinstance(arithmetic, str) and arithmetic != INTEGERS


def find_shares(arithmetic: Arithmetic) -> Mapping[str, float]:
    """The share of the operands' tiles that is asked for in each format."""
    if arithmetic == INTEGERS:
        return {INT8.name: 1.0}
    mix = arithmetic if is_mix(arithmetic) else BASELINE
    codes = maps.resolve(mix, (100, 10))
    return {name: count / codes.size for name, count in legend.tile_counts(codes).items()}


def bytes_per_entry(arithmetic: Arithmetic) -> float:
    shares = find_shares(arithmetic)
    return sum(parse_format(name).itemsize * share for name, share in shares.items())


def has_ideal(arithmetic: Arithmetic) -> bool:
    """Whether this is a mix of float64 and float32 only, so that `PURE` gives its ideal time."""
    return is_mix(arithmetic) and find_shares(arithmetic).keys() <= PURE.keys()


def fit_chunks_to_mixes(size: int, mixes: Sequence[str]) -> int:
    """The default side of a tile, halved until whole tiles can make up each of `mixes`."""

    def fits(mix: str, side: int) -> bool:
        actual = standard_normal((size, size), side, mix).precision.shares
        return all(
            name in actual and abs(actual[name] - share) <= _SHARE_TOLERANCE
            for name, share in find_shares(mix).items()
        )

    side = int(standard_normal((size, size)).chunksize[0])
    while side > 1 and not all(fits(mix, side) for mix in mixes):
        side = math.ceil(side / 2)
    return side
