"""Tile products on the integer units that are exact: of integers, and of int8 tiles."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter, slices
from dask_gemm_mp.backend.integer_units import FULL_RANGE
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.methods.dense import DENSE, round_tiles
from dask_gemm_mp.backend.slices import Lines
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import DenseTile, devices, parallel
from dask_gemm_mp.tile.dense import compiled_loops
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format

#: Several products of slices must be this much faster than float64, to pay for cutting them.
_LEAST_GAIN = 1.25
#: With this many slices in both operands together, a sum of `slices.MOST_DEPTH` terms is below 2⁵³.
_MOST_SLICES = 5
#: Less half of its range, a uint8 is an int8.
_LARGEST_UNSIGNED = 255
#: Up to this share of entries that are not zero, a loop over them beats even a fast BLAS.
_MOST_DENSITY = 0.1
#: From this many products of entries on, that loop is worth the import of Numba.
_LEAST_SPARSE_PRODUCTS = 2**28


class Integers(Method):
    """Both operands hold integers, and their product is exact.

    A task goes by the entries that it finds: it cuts them into as many slices as they need, or
    runs in float64 where that is faster. `format` is what the plan expects from their bounds.
    """

    digits = FLOAT64.digits
    checked = False
    all_or_nothing = True

    def __init__(self, fmt: Format) -> None:
        self.name = f"{fmt.short}:exact"
        self.format = fmt
        if fmt is not FLOAT64:
            self.note = f"the operands are integers, and their product in {fmt} is exact"

    def cost(self, rates: Rates) -> float:
        return 1 / rates[self.format.name] if self.format.name in rates else math.inf

    def time(self, facts: Facts, rates: Rates) -> float:
        a, b = facts.largest_integers
        if a is None or b is None or facts.ranks is not None or self is not expected(a, b, rates):
            return math.inf
        return self.cost(rates) * (1 if self.format is FLOAT64 else _count_products(a, b))

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for run in slices.join_steps(steps):
            a, b = slices.lines_of(run, sums.symmetric)
            if not (_multiply_exactly(run, a, b, sums) or _multiply_by_sparse(run, a, b, sums)):
                DENSE[FLOAT64].run(run, sums, -math.inf)


class Int8Tiles(Method):
    """Operands are rounded to int8 tiles, each under its own scale, whose products are exact."""

    name = INT8.short
    format = INT8
    digits = INT8.digits
    all_or_nothing = True

    def cost(self, rates: Rates) -> float:
        return INTEGERS[INT8].cost(rates)

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for a, b, mask in steps:
            if not all(tile.extent.finite for x in (a, b) for tile in x.dense.values()):
                DENSE[FLOAT32].run([(a, b, mask)], sums, log_cutoff)  # int8 has no NaN or inf.
                continue
            left = round_tiles(a, np.logical_or.reduce(mask, 2), INT8)
            right = round_tiles(b, np.logical_or.reduce(mask, 0), INT8)
            # The tiles along a line may differ in scale, and then cannot share an integer sum.
            for inner in np.eye(mask.shape[1], dtype=bool):
                INTEGERS[INT8].run([(left, right, mask & inner[:, None])], sums, log_cutoff)


def expected(a: int, b: int, rates: Rates) -> Method:
    """Give the exact method for integers up to `a` and `b`, named after how it is likely to run."""
    products = _count_products(a, b)
    if INT8.name in rates and (products == 1 or rates[INT8.name] / products >= _LEAST_GAIN):
        return INTEGERS[INT8]
    return INTEGERS[FLOAT32 if products == 1 and rates[FLOAT32.name] > 1 else FLOAT64]


def _count_products(a: int, b: int) -> float:
    """Count the products of slices that integers up to `a` and `b` are expected to need."""
    if max(a, b) <= _LARGEST_UNSIGNED:
        return 1
    counts = [1 if bound <= FULL_RANGE else _count_slices(bound) for bound in (a, b)]
    return math.prod(counts) if sum(counts) <= _MOST_SLICES else math.inf


def _count_slices(largest: float) -> int:
    """Count the digits in [-128, 127] that integers up to ±`largest` need."""
    count = 1
    while largest > 127 * (256**count - 1) // 255:
        count += 1
    return count


class _Digits(NamedTuple):
    """How an operand is cut without loss, and the `largest` magnitude of its digits."""

    slices: int
    scales: Floats
    largest: int = FULL_RANGE
    offset: int = 0


def _find_digits(lines: Lines) -> tuple[_Digits, _Digits | None]:
    """Find how to cut an operand. If it is like uint8, also give its one slice with an offset."""
    tiles = list(lines.tiles.values())
    for block in lines.blocks:
        block.with_extents()
    scales = lines.int8_scales()
    if scales is not None:
        return _Digits(1, scales, int(max(tile.extent.peak for tile in tiles))), None
    peak = max(math.ldexp(tile.extent.peak, tile.exponent) for tile in tiles)
    count = _count_slices(peak)
    scales = np.full(lines.span.length, 256.0 ** (count - 1))
    digits = _Digits(count, scales, int(min(peak, FULL_RANGE)))
    if count == 1 or peak > _LARGEST_UNSIGNED or any(map(_has_sign_bit, tiles)):
        return digits, None
    return digits, _Digits(1, np.ones(len(scales)), offset=FULL_RANGE)


def _has_sign_bit(tile: DenseTile) -> bool:
    return bool(tile.data.size and tile.data.view(f"i{tile.format.itemsize}").min() < 0)


def _multiply_exactly(steps: Sequence[Step], a: Lines, b: Lines, sums: Sums) -> bool:
    """Add the products of `steps` on the integer units. Return False where that does not pay."""
    of_a, a_unsigned = _find_digits(a)
    of_b, b_unsigned = (of_a, a_unsigned) if b is a else _find_digits(b)
    offset_pair = a_unsigned or of_a, b_unsigned or of_b
    if all(x.slices == 1 and (x.scales == 1).all() for x in offset_pair):
        of_a, of_b = offset_pair

    kernel = interface.current().int8.kernel(of_b.largest)
    products = of_a.slices * of_b.slices
    if kernel is None or of_a.slices + of_b.slices > _MOST_SLICES:
        return False
    if products > 1 and kernel.rate / products < _LEAST_GAIN:
        return False
    left = a.cut(of_a.slices, of_a.scales, of_a.offset)
    right = left if b is a else b.cut(of_b.slices, of_b.scales, of_b.offset)
    slices.multiply(steps, left, right, of_a.slices + of_b.slices - 1, kernel, sums, FLOAT64)
    return True


def _multiply_by_sparse(steps: Sequence[Step], a: Lines, b: Lines, sums: Sums) -> bool:
    """Add the products of `steps` by a loop over B's entries, if those are int8 and mostly zero."""
    entries = sum(tile.data.size for tile in b.tiles.values())
    scales = b.int8_scales()
    if devices.current.get() != "cpu" or scales is None or (scales != 1).any():
        return False
    if entries * a.span.length < _LEAST_SPARSE_PRODUCTS or compiled_loops() is None:
        return False
    if sum(np.count_nonzero(tile.data) for tile in b.tiles.values()) > _MOST_DENSITY * entries:
        return False
    loops = importlib.import_module("dask_gemm_mp.backend.cpu.sparse_loops")
    reached = np.logical_or.reduce([mask.any(1) for *_, mask in steps])
    places = sums.places(reached, FLOAT64, 0)

    def add_column(j: int) -> None:
        for step, (_, _, mask) in enumerate(steps):
            for inner in np.flatnonzero(mask[:, :, j].any(0)).tolist():
                lines = loops.compress(b.tiles[step, j, inner].data)
                for i in np.flatnonzero(mask[:, inner, j]).tolist():
                    values = a.tiles[step, i, inner].values(np.float64)
                    with meter.timed("kernel", FLOAT64.name):
                        loops.add_product(places[i, j], values, lines)
                    meter.count("flops", FLOAT64.name, 2 * len(values) * len(lines.values))

    parallel.each(add_column, range(reached.shape[1]), entries)
    return True


INTEGERS: dict[Format, Method] = {fmt: Integers(fmt) for fmt in (INT8, FLOAT32, FLOAT64)}
INT8_TILES = Int8Tiles()
METHODS = (*INTEGERS.values(), INT8_TILES)
