"""The one rule by which tiles are scaled, for storage and as operands of BLAS.

Narrowing first goes to float32, under the *band* of the tile's largest entry: the multiple of 64
that, as an exponent, brings that entry into [2**-32, 2**32). Ordinary data is in band 0, so
neighbouring tiles share a scale and multiply in one BLAS call. Entries then below both 2**-63 and
2**-40 of the largest become zero, because subnormals are slow on many CPUs. bfloat16 keeps the
band. float16 and float8 have little range, so their largest entry is moved to just below their
top binade.

int8 rounds each value once, to the nearest multiple of a power of two, ties to even. That power is
1 if the values are whole numbers from -128 to 127, and otherwise the least under which the largest
fits.

The sender of a tile and its receiver both convert by this rule, so the bits of a product do not
depend on which of them does it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.tile import gpu, kernels
from dask_gemm_mp.tile.dense import DenseTile, Extent
from dask_gemm_mp.tile.devices import Array, library_of
from dask_gemm_mp.tile.factored import is_factored
from dask_gemm_mp.tile.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT8,
    NEGATED,
    Format,
    holds,
)
from dask_gemm_mp.tile.protocol import Tile

BAND_WIDTH = 64
#: Products of two entries above 2**SMALL are normal float32 numbers.
SMALL = -63
#: Entries within 2**KEPT of a tile's largest are never flushed to zero.
KEPT = -40


def _band_of(top: int) -> int:
    """The band of magnitudes in [2**(top-1), 2**top)."""
    return (top + BAND_WIDTH // 2 - 1) // BAND_WIDTH * BAND_WIDTH


def band(tile: DenseTile) -> int:
    """The band of the largest entry of `tile`."""
    return _band_of(tile.top)


class Rounding(NamedTuple):
    """How a tile's values become data in a format."""

    exponent: int  #: The values are divided by 2 to this power.
    flush: float = 0.0  #: Magnitudes below this then become zero.
    limit: float = math.inf  #: Finite magnitudes above this are clipped to it.


def choose_rounding(tile: DenseTile, fmt: Format) -> Rounding:
    """The rule for storing `tile` in `fmt`."""
    if fmt is tile.format:
        return Rounding(tile.exponent)
    exponent = exponent_in(tile, fmt)
    if holds(fmt, tile.format):
        return Rounding(exponent)
    top = tile.top
    if fmt is INT8:
        # Only at the end of a dtype's range is the step too fine for the peak. See `_int8_step`.
        return Rounding(exponent, limit=fmt.largest if top >= 128 else math.inf)
    least = min(band(tile) + SMALL, top - 1 + KEPT)
    flush = 2.0 ** (least - exponent) if tile.reaches_below(least) else 0.0
    # Finite entries must not round up to 2**top where that is inf once the scale is applied.
    may_round_to_inf = top == 1024 or (top == 128 and fmt is not FLOAT32)
    limit = (1 - fmt.roundoff) * 2.0 ** (top - exponent) if may_round_to_inf else math.inf
    return Rounding(exponent, flush, limit)


def _operand_rounding(tile: DenseTile, fmt: Format) -> Rounding:
    """The rule for multiplying `tile` in `fmt`. Only a tile that is narrowed is flushed."""
    if fmt is FLOAT64 or (fmt in (FLOAT32, BFLOAT16) and tile.format.itemsize <= fmt.itemsize):
        return Rounding(operand_exponent(tile, fmt))
    return choose_rounding(tile, fmt)


def exponent_in(tile: DenseTile, fmt: Format) -> int:
    """The exponent of ``convert(tile, fmt)``."""
    if fmt is FLOAT64:
        return 0
    if holds(fmt, tile.format):
        rebased = fmt is FLOAT32 and tile.format not in (FLOAT32, BFLOAT16)
        return band(tile) if rebased else tile.exponent
    if fmt in (FLOAT32, BFLOAT16):
        return band(tile)
    if fmt is INT8:
        return _int8_step(tile)
    return tile.top - (fmt.max_exponent - 1)


def _int8_step(tile: DenseTile) -> int:
    """The exponent of the power of two to whose multiples int8 rounds a float `tile`."""
    if not tile.extent.finite:
        raise ValueError(
            "int8 cannot hold NaN or inf, which a tile has; give precision= a float format for it"
        )
    if _has_int8_values(tile):
        return 0
    fraction, top = math.frexp(tile.extent.peak)
    top += tile.exponent
    # A peak that rounds up to 2**top needs the next step. Where that would be inf, it is clipped.
    rounds_up = fraction >= 127.5 / 128 and top not in (128, 1024)
    return top - INT8.digits + int(rounds_up)


def _has_int8_values(tile: DenseTile) -> bool:
    """Whether all values of a finite `tile` are whole numbers from -128 to 127."""
    if not tile.extent.peak:
        return True
    if tile.top > 8 or tile.reaches_below(0):
        return False
    values = tile.temporary("convert", np.float64 if tile.format is FLOAT64 else np.float32)
    tile.write(values)
    rounded = library_of(values).rint(values, out=tile.temporary("rounded", values.dtype))
    is_whole = (rounded == values).all()
    # Only a peak above 127 needs another look, as it fits if it is -128.
    peak = math.ldexp(tile.extent.peak, tile.exponent)
    return bool(is_whole and (peak <= 127 or (peak == 128 and (values < 128).all())))


def convert(tile: DenseTile, fmt: Format, out: Array | None = None) -> DenseTile:
    """Convert `tile` to `fmt`: exactly if `fmt` holds its format, else by the scaling rule.

    If `out` is given, the new tile's data is written there.
    """
    if fmt is tile.format and out is None:
        return tile
    if out is None:
        out = library_of(tile.data).empty_like(tile.data, dtype=fmt.carrier)
    return kernels.of(out).convert([(tile, fmt, out)])[0]


def convert_all(jobs: Sequence[kernels.Conversion]) -> list[DenseTile]:
    """Run `convert` on each ``(tile, fmt, out)`` of one device. A GPU takes two launches in all."""
    return kernels.on(jobs[0][0].device).convert(jobs) if jobs else []


def wrap_data(tile: DenseTile, fmt: Format, out: Array, exponent: int) -> DenseTile:
    """Make the tile whose data is `out`, to which `tile` was written in `fmt` under `exponent`."""
    return tile.holding(out) if fmt is tile.format else DenseTile(out, fmt, exponent)


def scale_by_power(tile: Tile, power: int, negate: bool) -> Tile:
    """Multiply `tile` by ±2**power. Below float64 only its sign bits and its scale change.

    The result is exact, so a negated int8 tile is wider: see `formats.NEGATED`.
    """
    if is_factored(tile):
        return tile.times(-1.0 if negate else 1.0, power)
    tile = tile.dense()
    if negate:
        tile = convert(tile, FORMATS[NEGATED[tile.format.code]])
    fmt = tile.format
    data = tile.data
    if negate:
        unsigned = np.dtype(f"u{fmt.itemsize}")
        sign_bit = unsigned.type(1 << (8 * fmt.itemsize - 1))
        data = (data.view(unsigned) ^ sign_bit).view(fmt.carrier)
    result = DenseTile(data, fmt, tile.exponent + power, tile.known_extent)
    if fmt is FLOAT64 and power:
        return DenseTile(result.values(), fmt)  # A float64 tile has no scale.
    return result


def storage_error(fmt: Format, entries: Any) -> Any:
    """A bound on ‖narrowed − tile‖ / ‖tile‖ for tiles of `entries` entries."""
    return fmt.error_bound(entries, flushed=2.0**KEPT)


def operand_exponent(tile: DenseTile, fmt: Format) -> int:
    """The exponent under which `tile` enters products in `fmt`."""
    return exponent_in(tile, fmt) if fmt in (FLOAT64, FLOAT16, INT8) else band(tile)


def write_operand(tile: DenseTile, fmt: Format, out: Array) -> None:
    """Write the data of `tile` in `fmt`, under its `operand_exponent`."""
    kernels.of(out).write(tile, out, fmt, *_operand_rounding(tile, fmt))


def operand_target(tile: DenseTile, fmt: Format, out: Array | None = None) -> gpu.Target:
    """Describe `write_operand` as a row of a GPU's table. A missing `out` must be set later."""
    exponent, flush, limit = _operand_rounding(tile, fmt)
    return gpu.Target(out, fmt, [tile.term(exponent)], flush, limit)  # type: ignore[arg-type]


def lift_subnormals(tiles: Sequence[DenseTile]) -> list[DenseTile]:
    """Scale up, exactly, those `tiles` on a GPU that would have subnormals as float16 operands."""
    result = list(tiles)
    targets = []
    for n, tile in enumerate(tiles):
        # This moves the largest entry to just below 2**15.
        shift = 15 - (tile.top - tile.exponent)
        if holds(FLOAT16, tile.format) and has_half_subnormals(tile) and shift > 0:
            peak, floor, finite = tile.extent
            exponent = tile.exponent - shift
            data = library_of(tile.data).empty_like(tile.data, FLOAT16.carrier)
            targets.append(gpu.Target(data, FLOAT16, [tile.term(exponent)]))
            extent = Extent(peak * 2.0**shift, floor * 2.0**shift, finite)
            result[n] = DenseTile(data, FLOAT16, exponent, [extent])
    gpu.write(targets)
    return result


def has_half_subnormals(tile: DenseTile) -> bool:
    """Whether `tile` has entries below float16's normal numbers, as an operand in that format."""
    return tile.reaches_below(operand_exponent(tile, FLOAT16) - 14)


def range_risks(tile: DenseTile) -> tuple[bool, bool]:
    """Whether `tile` is scaled down as an operand, and whether it then has entries below 2**SMALL.

    Both can only be true of tiles that were stored as they came, without narrowing. A product
    whose tiles have both risks between them could lose terms to underflow in float32.
    """
    if tile.format not in (FLOAT32, BFLOAT16):
        return False, False
    return band(tile) > tile.exponent, tile.reaches_below(band(tile) + SMALL)


def sum_exponent(fmt: Format, exponents: tuple[int, int]) -> int:
    """The exponent of the sum that takes products in `fmt` of operands with these `exponents`.

    Each float16 tile has a scale of its own, with its largest entry near 2**15. Their products
    are summed in the bands of those entries, so that they share a few arrays.
    """
    return sum(_band_of(e + 15) if fmt is FLOAT16 else e for e in exponents)
