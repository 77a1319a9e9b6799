"""Plots of precision maps and plans.

Matplotlib is optional, so it is imported only when something is drawn.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.display import legend, text
from dask_gemm_mp.tile.formats import Codes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Tiles are outlined up to this many along an axis.
_MOST_OUTLINED_TILES = 40
#: Beyond this ratio of its sides, a map is stretched so that it stays readable.
_MOST_OBLONG = 4


def require_matplotlib() -> None:
    """Raise an ImportError that names the remedy, unless plots can be drawn."""
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError(
            "plots need Matplotlib, which the extra `plot` brings: pip install 'dask-gemm-mp[plot]'"
        ) from error


def new_axes(size: tuple[float, float], columns: int = 1) -> list[Axes]:
    """Axes in a row, on a figure that pyplot shows."""
    require_matplotlib()
    from matplotlib import pyplot

    _, axes = pyplot.subplots(1, columns, figsize=size, layout="constrained", squeeze=False)
    return list(axes[0])


def precision_map(ax: Axes, shades: Codes) -> None:
    """A heat map of formats and ranks, with their shares in a legend below it."""
    from matplotlib.colors import to_rgba_array
    from matplotlib.ticker import MaxNLocator

    rows, cols = shades.shape
    if shades.size:
        palette = np.round(255 * to_rgba_array([*legend.COLOURS.values()])).astype(np.uint8)
        # Any smoothing would blend two formats into the colour of a third.
        ax.imshow(palette[shades], interpolation="nearest", aspect="auto")
        ax.set_box_aspect(float(np.clip(rows / cols, 1 / _MOST_OBLONG, _MOST_OBLONG)))
    if max(rows, cols) <= _MOST_OUTLINED_TILES:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, cols - 0.5, "white", linewidth=0.5)
        ax.vlines(np.arange(1, cols) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5]))
    ax.set(xlabel="tile column", ylabel="tile row")
    counts = legend.tile_counts(shades)
    labels = {name: f"{name} {text.percent(count / shades.size)}" for name, count in counts.items()}
    _add_legend_below(ax, labels)


def flop_shares(ax: Axes, flops: Mapping[str, float]) -> None:
    """A bar for the share of the flops in each format."""
    total = sum(flops.values())
    shares = {name: amount / total for name, amount in flops.items() if amount}
    colours = [legend.colour(name) for name in shares]
    percentages = [100 * share for share in shares.values()]
    bars = ax.barh(list(shares), percentages, height=0.7, color=colours)
    ax.bar_label(bars, [text.percent(share) for share in shares.values()], padding=3)
    # The axes have room for at least four bars, so that a single one does not fill them.
    margin = max(4 - len(shares), 0) / 2
    ax.set_ylim(len(shares) - 0.5 + margin, -0.5 - margin)
    # The room beyond 100% is for the label of a full bar.
    ax.set(xlim=(0, 118), xticks=range(0, 101, 25))
    ax.set(title="Formats of the tile products", xlabel="share of the flops (%)")
    ax.spines[["top", "right"]].set_visible(False)


def worker_loads(ax: Axes, loads: NDArray[np.float64]) -> None:
    """A bar for each worker, split by format.

    ``loads[worker, format code]`` is a time, in units of the time of one float64 flop.
    """
    from matplotlib.ticker import MaxNLocator

    workers = np.arange(len(loads))
    below = np.zeros(len(loads))
    width = 0.8 if len(loads) <= 64 else 1
    for fmt in legend.ORDERED_FORMATS:
        heights = loads[:, fmt.code] / 1e9
        if heights.any():
            ax.bar(workers, heights, width, bottom=below, color=fmt.colour)
            below = below + heights
    ax.axhline(below.mean(), color=ax.xaxis.label.get_color(), linestyle="--", label="mean")
    ax.legend(frameon=False, loc="upper right", borderaxespad=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 8]))
    ax.set(xlim=(-0.7, len(loads) - 0.3), ylim=(0, 1.15 * below.max() or 1))
    ax.set(title="Load per worker", xlabel="worker", ylabel="time, as Gflop of float64")
    ax.spines[["top", "right"]].set_visible(False)


def _add_legend_below(ax: Axes, labels: Mapping[str, str]) -> None:
    from matplotlib.patches import Patch
    from matplotlib.transforms import ScaledTranslation

    # A fixed distance in points clears the axis label whatever the shape of the map.
    below = ax.transAxes + ScaledTranslation(0, -34 / 72, ax.figure.dpi_scale_trans)
    ax.legend(
        handles=[Patch(color=legend.colour(name), label=label) for name, label in labels.items()],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=2,
        frameon=False,
        fontsize="small",
        handlelength=1,
        columnspacing=1,
    )
