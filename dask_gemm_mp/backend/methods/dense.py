"""Tile products by BLAS, in one format."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import Block, scaling
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import (
    BFLOAT16,
    DIGITS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    Format,
    holds,
)

#: Rounding to a format changes a number by this many roundoffs in root mean square, if significands
#: are spread evenly on a logarithmic scale: √(1/(8·ln 2)).
OPERAND_ROUNDING = 0.42


class Dense(Method):
    """Operands are rounded to a format, and their products summed in float32 at least."""

    def __init__(self, fmt: Format) -> None:
        self.name, self.format, self.digits = fmt.short, fmt, fmt.digits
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
            a, b = (DIGITS[codes] > self.digits for codes in facts.codes)
            factor += (OPERAND_ROUNDING * self.format.roundoff) ** 2 * (1.0 * a[:, :, None] + b)
        return facts.typical**2 * factor  # type: ignore[no-any-return]

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for step in steps:
            multiply(step, interface.current().runs_as(self.format), sums, log_cutoff=log_cutoff)

    def run_exactly(self, steps: Sequence[Step], sums: Sums) -> None:
        DENSE[FLOAT64].run(steps, sums, -math.inf)


def stand_in(fmt: Format, rates: Rates) -> Format:
    """`fmt` if a device with these rates has it, and else the narrowest one there that holds it."""
    if fmt.name in rates:
        return fmt
    wider = (f for f in FORMATS if f.name in rates and f.letter and holds(f, fmt))
    return min(wider, key=lambda f: (f.itemsize, -f.digits))


def multiply(
    step: Step,
    fmt: Format,
    sums: Sums,
    gemm: interface.Gemm | None = None,
    log_cutoff: float = -math.inf,
) -> None:
    """Add the products of `step` to `sums`, one pair of operand scales at a time.

    A GPU calls `gemm` in place of its own, if that is given.
    """
    (a, b, mask), device = step, interface.current()
    if not mask.any():
        return
    left = device.pack(a, np.logical_or.reduce(mask, 2), fmt, "a")
    right = device.pack(b, np.logical_or.reduce(mask, 0), fmt, "b")
    left.log_cutoff = log_cutoff
    unsafe = left.scaled_down[:, :, None] | right.scaled_down
    unsafe &= left.has_tiny[:, :, None] | right.has_tiny
    flushed = mask & ~unsafe & (left.flushed[:, :, None] | right.flushed)
    sizes = a.region.rows.sizes, a.region.cols.sizes, b.region.cols.sizes
    for x, y in itertools.product(*(np.unique(o.exponents).tolist() for o in (left, right))):
        scaled = (left.exponents == x)[:, :, None] & (right.exponents == y)
        if (chosen := mask & scaled & ~(unsafe | flushed)).any():
            device.multiply(left, right, chosen, (x, y), sums, gemm)
            meter.count("flops", fmt.name, 2 * int(np.einsum("ilj,i,l,j", chosen, *sizes)))
    # No one scale keeps the other products within the range of `fmt`, so they run wider. Their
    # tiles are narrowed first, as a sender might have done, so that either may convert them.
    for rest, narrow, wide in (mask & unsafe, FLOAT32, FLOAT64), (flushed, fmt, FLOAT32):
        if rest.any():
            step = _narrowed(a, rest.any(2), narrow), _narrowed(b, rest.any(0), narrow), rest
            multiply(step, wide, sums)


def _narrowed(block: Block, used: Any, fmt: Format) -> Block:
    tiles = {
        index: tile if holds(fmt, tile.format) else scaling.convert(tile, fmt)
        for at, index in block.region
        if used[at] and index in block.tiles and (tile := block.dense_tile(at))
    }
    return Block(block.region, tiles)


DENSE: dict[Format, Method] = {fmt: Dense(fmt) for fmt in FORMATS[1:]}
METHODS = tuple(DENSE.values())
