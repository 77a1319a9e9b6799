"""The tasks that make the operands of the products from blocks of the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8
from dask_gemm_mp.statistics.strips import cut_strips, read_tile
from dask_gemm_mp.statistics.variables import Variables
from dask_gemm_mp.tile import Block, DenseTile, Region, devices, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.formats import ZERO

#: It makes part of a tile from the data's values, the variables, and its rows among those.
MakeTile = Callable[[NDArray[Any], Variables, slice], NDArray[Any]]


def make_operand(
    region: Region, make: MakeTile, only_if_exact: bool, variables: Variables, data: Sequence[Block]
) -> Block:
    """Make the tiles of `region`. With `only_if_exact`, those of floats are left out as zeros."""
    if only_if_exact and not variables.exact:
        return Block(region, {})
    block = Block.gather(region, data)

    def make_tile(at: Index) -> DenseTile:
        x = read_tile(block, at)
        strips = cut_strips(x.shape, region.rows.starts[at[0]])
        # The tile is int8 if all of its strips are.
        values = np.concatenate([make(x[strip], variables, rows) for strip, rows in strips])
        return DenseTile.of(values).on(devices.current.get())

    positions = [at for at, _ in region]
    made = parallel.each(make_tile, positions, math.prod(region.shape))
    tiles = dict(zip(positions, made, strict=True))
    codes = np.full(region.numblocks, ZERO.code, np.uint8)
    for at, tile in tiles.items():
        codes[at] = tile.format.code
    return Block.build(region, codes, lambda at, _: tiles.pop(at)).with_extents()


def mark_present(x: NDArray[Any], variables: Variables, rows: slice) -> NDArray[Any]:
    """Give 1 for each entry that counts, and 0 for the others, less 1 in rows that mark gaps."""
    mask: NDArray[Any] = np.isfinite(x).view(np.int8) - variables.marks_gaps[rows, None]
    return mask


def centre(x: NDArray[Any], variables: Variables, rows: slice) -> NDArray[Any]:
    """Give z as floats, with 0 for what is missing."""
    z: NDArray[Any] = x - variables.shift[rows, None]
    if not variables.exact:
        z -= variables.residual[rows, None]
        np.ldexp(z, variables.exponent[rows, None], out=z)
    np.copyto(z, 0, where=~np.isfinite(x))
    z[variables.is_nan[rows]] = 0
    return z


def centre_to_integers(x: NDArray[Any], variables: Variables, rows: slice) -> NDArray[Any]:
    """Give z as whole numbers."""
    if x.dtype == np.int8 and variables.exact and not variables.is_nan[rows].any():
        shift = variables.shift[rows, None]
        if (abs(shift) <= LARGEST_INT8).all():
            return _narrow(x - shift.astype(np.int16), variables)
    return _narrow(centre(x, variables, rows), variables)


def square_to_integers(x: NDArray[Any], variables: Variables, rows: slice) -> NDArray[Any]:
    """Give z² as whole numbers."""
    z = centre(x, variables, rows)
    return _narrow(np.square(z, out=z), variables)


def _narrow(z: NDArray[Any], variables: Variables) -> NDArray[Any]:
    if not variables.exact:
        np.rint(z, out=z)
        return z
    fits = z.min(initial=0) >= -LARGEST_INT8 and z.max(initial=0) < LARGEST_INT8
    return z.astype(np.int8) if fits else z.astype(np.float64, copy=False)
