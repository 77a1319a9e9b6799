"""Precision maps: a format for every tile."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.display import html, legend, plots
from dask_gemm_mp.tile.formats import (
    FORMATS,
    ITEMSIZES,
    NAMES,
    STORED,
    ZERO,
    Codes,
    Format,
    parse_format,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Chunks = tuple[tuple[int, ...], tuple[int, ...]]

#: A string that starts with a number, or has a colon, is meant as a mix and not as a format.
_LOOKS_LIKE_MIX = re.compile(r"\s*[-+.\d]|.*:")
#: One part of a mix is a share and a format, such as "80D" or "20% fp32".
_MIX_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%?\s*([A-Za-z]\w*)\s*")


class PrecisionMap:
    """An immutable grid of formats, one per tile.

    Parameters
    ----------
    names
        A 2-D array of format names, aliases or letters.

    Examples
    --------
    >>> PrecisionMap([["D", "fp32"], ["fp32", "D"]]).shares
    {'float64': 0.5, 'float32': 0.5}
    """

    __slots__ = ("_codes", "_shades")
    _codes: Codes
    #: The colour of each tile in a picture. In the map of a matrix, it also shows the tile's rank.
    _shades: Codes

    def __init__(self, names: Any) -> None:
        grid = np.asarray(names, dtype=object)
        if grid.ndim != 2:
            raise ValueError(f"a precision map is a 2-D array of names, not of shape {grid.shape}")
        known = {name: parse_format(name).code for name in set(grid.flat)}
        self._set(np.array([known[name] for name in grid.flat], np.uint8).reshape(grid.shape))

    def _set(self, codes: Codes, shades: Codes | None = None) -> PrecisionMap:
        # Backed by bytes, so that not even the writeable flag can be set again.
        frozen = np.frombuffer(codes.astype(np.uint8).tobytes(), np.uint8).reshape(codes.shape)
        object.__setattr__(self, "_codes", frozen)
        object.__setattr__(self, "_shades", frozen if shades is None else shades)
        return self

    @classmethod
    def uniform(cls, shape: Sequence[int], format: Any) -> PrecisionMap:
        """One format for all tiles of a grid of `shape`.

        Examples
        --------
        >>> PrecisionMap.uniform((2, 3), "bf16").shares
        {'bfloat16': 1.0}
        """
        return from_codes(np.full(_grid_shape(shape), parse_format(format).code, np.uint8))

    @classmethod
    def random(cls, shape: Sequence[int], mix: str, seed: int = 0) -> PrecisionMap:
        """The shares of `mix`, rounded by largest remainder and placed at random by `seed`.

        Examples
        --------
        >>> PrecisionMap.random((10, 10), "80D:20S", seed=1).shares
        {'float64': 0.8, 'float32': 0.2}
        """
        shape = _grid_shape(shape)
        shares = parse_mix(mix)
        counts = _apportion(list(shares.values()), math.prod(shape))
        codes = np.repeat(np.array([f.code for f in shares], np.uint8), counts)
        rng = np.random.default_rng(check_seed(seed))
        return from_codes(rng.permutation(codes).reshape(shape))

    @classmethod
    def banded(
        cls, shape: Sequence[int], formats: Sequence[Any], width: int | Sequence[int] = 1
    ) -> PrecisionMap:
        """Bands of `formats` from the diagonal outwards; the last one fills the rest.

        `width` is the number of tile diagonals in each band but the last, on either side.

        Examples
        --------
        >>> PrecisionMap.banded((4, 4), ["D", "S", "H"]).names[0].tolist()
        ['float64', 'float32', 'float16', 'float16']
        """
        if isinstance(formats, str) or not len(formats):
            raise ValueError(f"formats must be a list such as ['D', 'S'], not {formats!r}")
        widths = np.full(len(formats) - 1, width) if np.ndim(width) == 0 else np.asarray(width)
        if len(widths) != len(formats) - 1 or (widths < 1).any():
            raise ValueError(
                f"width must be a positive number or a list of {len(formats) - 1}, not {width!r}"
            )
        rows, cols = np.indices(_grid_shape(shape))
        codes = np.array([parse_format(f).code for f in formats], np.uint8)
        bands = np.searchsorted(np.cumsum(widths), abs(rows - cols), side="right")
        return from_codes(codes[bands])

    @property
    def shape(self) -> tuple[int, int]:
        """Tiles along each axis."""
        return self._codes.shape[0], self._codes.shape[1]

    @property
    def names(self) -> NDArray[np.str_]:
        """The name of each tile's format. A tile that takes no memory is "zero"."""
        names: NDArray[np.str_] = NAMES[self._codes]
        names.flags.writeable = False
        return names

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the tiles in each format that occurs, widest first."""
        counts = np.bincount(self._codes.ravel(), minlength=len(FORMATS))
        present = (f for f in (*STORED, ZERO) if counts[f.code])
        return {f.name: float(counts[f.code] / self._codes.size) for f in present}

    @property
    def T(self) -> PrecisionMap:
        """The map of the transposed matrix."""
        return object.__new__(PrecisionMap)._set(self._codes.T, self._shades.T)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the map as a heat map with a legend, on `ax` or a new figure; return the axes.

        The map of a matrix shows its factored tiles by rank. It needs Matplotlib, which the extra
        ``plot`` brings.

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> ax = PrecisionMap.random((100, 100), "80D:20S").plot(Figure().subplots())
        >>> [label.get_text() for label in ax.get_legend().get_texts()]
        ['float64 80.0%', 'float32 20.0%']
        """
        if ax is None:
            (ax,) = plots.new_axes((4.5, 4.8))
        plots.precision_map(ax, self._shades)
        return ax

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a PrecisionMap is immutable; make a new one from its names")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PrecisionMap) and np.array_equal(self._codes, other._codes)

    def __hash__(self) -> int:
        return hash(self.__dask_tokenize__())

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return "PrecisionMap", self.shape, self._codes.tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds names, because the codes may be numbered anew in a later version.
        return PrecisionMap, (self.names,)

    def __repr__(self) -> str:
        return f"PrecisionMap<{self.shape[0]}x{self.shape[1]} tiles, {describe(self)}>"

    def _repr_html_(self) -> str:
        return html.precision_map(self._shades)


def from_codes(codes: Codes, ranks: NDArray[np.int64] | None = None) -> PrecisionMap:
    """Make a map from format codes. Its pictures show `ranks`, which are -1 for dense tiles."""
    shades = None
    if ranks is not None and ranks.max(initial=-1) >= 0:
        shades = legend.shades(codes, ranks)
    return object.__new__(PrecisionMap)._set(codes, shades)


def codes_of(precision: PrecisionMap) -> Codes:
    return precision._codes


def describe(precision: PrecisionMap) -> str:
    """Return the name of a map's only format, or its mix."""
    shares = precision.shares
    if len(shares) == 1:
        return next(iter(shares))
    return ":".join(f"{100 * s:.3g}{parse_format(name).letter}" for name, s in shares.items())


def tile_bytes(codes: Codes, chunks: Chunks) -> NDArray[np.int64]:
    sizes: NDArray[np.int64] = ITEMSIZES[codes] * np.outer(*chunks).astype(np.int64)
    return sizes


def parse_mix(mix: str) -> dict[Format, Fraction]:
    """Return the fraction of each format in a mix such as "80D:20S", widest first."""
    shares: dict[Format, Fraction] = {}
    for part in mix.split(":"):
        if not (match := _MIX_PART.fullmatch(part)):
            raise ValueError(
                f"{part!r} in the mix {mix!r} is not a share and a format, as in '80D'"
            )
        try:
            fmt = parse_format(match[2])
        except ValueError as error:
            raise ValueError(f"in the mix {mix!r}: {error}") from None
        if fmt not in STORED or fmt in shares:
            cause = "twice" if fmt in shares else "which would drop tiles at random"
            raise ValueError(f"the mix {mix!r} names {fmt.name}, {cause}")
        shares[fmt] = Fraction(match[1])
    total = sum(shares.values())
    if abs(float(total) - 100) > 0.11:  # Three shares of 33.3 must pass.
        raise ValueError(f"the shares of the mix {mix!r} sum to {float(total):g}, not 100")
    return {f: shares[f] / total for f in STORED if f in shares}


def resolve(precision: object, shape: tuple[int, int], seed: int = 0) -> Codes:
    """Return the codes that a ``precision=`` argument means for a grid of `shape` tiles."""
    if isinstance(precision, str) and _LOOKS_LIKE_MIX.match(precision):
        precision = PrecisionMap.random(shape, precision, seed)
    elif isinstance(precision, list | tuple | np.ndarray):
        precision = PrecisionMap(precision)
    elif not isinstance(precision, PrecisionMap):
        precision = PrecisionMap.uniform(shape, precision)
    if precision.shape != shape:
        raise ValueError(
            f"the precision map has shape {precision.shape}, but the array has {shape} tiles"
        )
    return precision._codes


def check_seed(seed: Any) -> int:
    if not isinstance(seed, int | np.integer) or int(seed) < 0:
        raise ValueError(f"seed must be an integer of at least 0, not {seed!r}")
    return int(seed)


def _apportion(shares: Sequence[Fraction], total: int) -> list[int]:
    """Split `total` into whole numbers by `shares`. The largest remainders are rounded up."""
    quotas = [share * total for share in shares]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda n: -(quotas[n] % 1))
    for n in by_remainder[: total - sum(counts)]:
        counts[n] += 1
    return counts


def _grid_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"a map's shape is two positive counts of tiles, not {shape!r}")
    return operator.index(shape[0]), operator.index(shape[1])
