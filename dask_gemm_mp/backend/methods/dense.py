"""Tile products by BLAS, in one format."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import Block, scaling
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import (
    BFLOAT16,
    DIGITS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT8,
    ZERO,
    Format,
    holds,
)

#: Rounding to a format changes a number by this many roundoffs in root mean square, if significands
#: are spread evenly on a logarithmic scale: √(1/(8·ln 2)).
OPERAND_ROUNDING = 0.42


class Dense(Method):
    """Operands are rounded to a format, and their products summed in float32 at least."""

    def __init__(self, fmt: Format) -> None:
        self.name = fmt.short
        self.format = fmt
        self.sum_format = FLOAT64 if fmt is FLOAT64 else FLOAT32
        self.digits = fmt.digits
        self.checked = fmt is not FLOAT64
        self.reads = fmt if fmt in (FLOAT64, FLOAT16, BFLOAT16) else FLOAT32

    def cost(self, rates: Rates) -> float:
        return 1 / rates[stand_in(self.format, rates).name]

    def squared_error(self, facts: Facts) -> Floats | float:
        """typical² · ((growth·u₃₂)² + (0.42·u)² · the number of operands rounded to u)."""
        if self.format is FLOAT64:
            return 0.0
        factor: Floats | float = (facts.growth * FLOAT32.roundoff) ** 2
        if self.format is not FLOAT32:
            a_rounds, b_rounds = (DIGITS[codes] > self.digits for codes in facts.codes)
            rounded_operands = a_rounds[:, :, None].astype(float) + b_rounds
            factor += (OPERAND_ROUNDING * self.format.roundoff) ** 2 * rounded_operands
        errors: Floats = facts.typical**2 * factor
        return errors

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for step in steps:
            multiply(step, interface.current().runs_as(self.format), sums, log_cutoff=log_cutoff)

    def run_exactly(self, steps: Sequence[Step], sums: Sums) -> None:
        DENSE[FLOAT64].run(steps, sums, -math.inf)


def stand_in(fmt: Format, rates: Rates) -> Format:
    """Give `fmt` if a device with these rates has it, or else its narrowest that holds `fmt`."""
    if fmt.name in rates:
        return fmt
    wider = (f for f in FORMATS if f.name in rates and f.letter and holds(f, fmt))
    return min(wider, key=lambda f: (f.itemsize, -f.digits))


def multiply(step: Step, fmt: Format, sums: Sums, log_cutoff: float = -math.inf) -> None:
    """Add the products of `step` to `sums`, one pair of operand scales at a time."""
    a, b, mask = step
    if not mask.any():
        return
    backend = interface.current()
    left = backend.pack(a, np.logical_or.reduce(mask, 2), fmt, "a")
    right = backend.pack(b, np.logical_or.reduce(mask, 0), fmt, "b")
    left.log_cutoff = log_cutoff

    # No one scale keeps these two kinds of product within the range of `fmt`.
    scaled_down = left.scaled_down[:, :, None] | right.scaled_down
    has_tiny = left.has_tiny[:, :, None] | right.has_tiny
    underflows = mask & scaled_down & has_tiny
    flushed = mask & ~underflows & (left.flushed[:, :, None] | right.flushed)
    in_range = mask & ~(underflows | flushed)

    sizes = a.region.rows.sizes, a.region.cols.sizes, b.region.cols.sizes
    left_exponents = np.unique(left.exponents).tolist()
    right_exponents = np.unique(right.exponents).tolist()
    for x, y in itertools.product(left_exponents, right_exponents):
        chosen = in_range & (left.exponents == x)[:, :, None] & (right.exponents == y)
        if chosen.any():
            backend.multiply(left, right, chosen, (x, y), sums)
            meter.count("flops", fmt.name, 2 * int(np.einsum("ilj,i,l,j", chosen, *sizes)))
    _multiply_wider((a, b, underflows), sums, round_to=FLOAT32, run_in=FLOAT64)
    _multiply_wider((a, b, flushed), sums, round_to=fmt, run_in=FLOAT32)


def _multiply_wider(step: Step, sums: Sums, round_to: Format, run_in: Format) -> None:
    """Run products in a wider format than planned.

    Their tiles are rounded first, as a sender might have done, so that the bits do not depend on
    whether the sender or the receiver converts them.
    """
    a, b, mask = step
    if mask.any():
        left = round_tiles(a, np.logical_or.reduce(mask, 2), round_to)
        right = round_tiles(b, np.logical_or.reduce(mask, 0), round_to)
        multiply((left, right, mask), run_in, sums)


def round_tiles(block: Block, used: Mask, fmt: Format) -> Block:
    """Make a block of the `used` tiles, rounding those that `fmt` does not hold."""
    tiles = {}
    for at, index in block.region:
        if used[at] and index in block.tiles:
            tile = block.dense_tile(at)
            tiles[index] = tile if holds(fmt, tile.format) else scaling.convert(tile, fmt)
    return Block(block.region, tiles)


DENSE: dict[Format, Method] = {fmt: Dense(fmt) for fmt in FORMATS if fmt not in (ZERO, INT8)}
METHODS = tuple(DENSE.values())
