"""What the core knows of tiles that are held as low-rank factors. `lowrank` implements them."""

from __future__ import annotations

from dask_gemm_mp.tile.formats import E4M3, FLOAT16, FLOAT32, FLOAT64

#: The formats of a tile's directions, from the leading ones to the trailing ones.
FACTOR_FORMATS = (FLOAT64, FLOAT32, FLOAT16, E4M3)
#: Entries of a direction are at most 1. They are stored times this, to use a narrow format's range.
LIFTS = {FLOAT64: 1.0, FLOAT32: 1.0, FLOAT16: 2.0**14, E4M3: 2.0**8}
#: The rows and columns of a part in a larger tile.
Place = tuple[slice, slice]


#: Tiles with a shorter side than this stay dense: their factors would save less than they cost.
LEAST_FACTORED_SIDE = 48
#: No rank is above this share of a tile's shorter side.
_MOST_SHARE = 0.75


def most_rank(height: int, width: int) -> int:
    """The largest rank at which a tile is worth holding as factors; 0 if there is none."""
    if min(height, width) < LEAST_FACTORED_SIDE:
        return 0
    # Factors with as many entries as the tile still gain, as most of their directions are narrow.
    return int(min(height * width / (height + width), _MOST_SHARE * min(height, width)))
