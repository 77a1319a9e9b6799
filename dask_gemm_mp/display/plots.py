"""Matplotlib figures. Matplotlib is optional, so it is imported only when something is drawn."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.display import legend, text
from dask_gemm_mp.tile.formats import FORMATS, Codes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Tiles are outlined up to this many along an axis.
_OUTLINED = 40
#: Beyond this ratio of its sides, a map is stretched so that it stays readable.
_MOST_OBLONG = 4
_PANELS_PER_ROW = 4

#: For each mix, the fraction of its tiles by format name.
MixShares = Mapping[str, Mapping[str, float]]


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
    if max(rows, cols) <= _OUTLINED:
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, cols - 0.5, "white", linewidth=0.5)
        ax.vlines(np.arange(1, cols) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5]))
    ax.set(xlabel="tile column", ylabel="tile row")
    counts = legend.tile_counts(shades).items()
    _legend_below(ax, {name: f"{name} {text.percent(n / shades.size)}" for name, n in counts})


def flop_shares(ax: Axes, flops: Mapping[str, float]) -> None:
    """A bar for the share of the flops in each format."""
    total = sum(flops.values())
    shares = {name: amount / total for name, amount in flops.items() if amount}
    colours = [legend.colour(name) for name in shares]
    bars = ax.barh(list(shares), [100 * s for s in shares.values()], 0.7, color=colours)
    ax.bar_label(bars, [text.percent(share) for share in shares.values()], padding=3)
    # Room for four bars at least, so that a single one does not fill the axes.
    spare = max(4 - len(shares), 0) / 2
    ax.set(xlim=(0, 118), ylim=(len(shares) - 0.5 + spare, -0.5 - spare), xticks=range(0, 101, 25))
    ax.set(title="Formats of the tile products", xlabel="share of the flops (%)")
    ax.spines[["top", "right"]].set_visible(False)


def worker_loads(ax: Axes, loads: NDArray[np.float64]) -> None:
    """Stacked bars of `loads`, a table by worker and format code, in the time of a float64 flop."""
    from matplotlib.ticker import MaxNLocator

    workers, below = np.arange(len(loads)), np.zeros(len(loads))
    for fmt in reversed(FORMATS):
        if (heights := loads[:, fmt.code] / 1e9).any():
            width = 0.8 if len(loads) <= 64 else 1
            ax.bar(workers, heights, width, bottom=below, color=fmt.colour)
            below = below + heights
    ax.axhline(below.mean(), color=ax.xaxis.label.get_color(), linestyle="--", label="mean")
    ax.legend(frameon=False, loc="upper right", borderaxespad=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 8]))
    ax.set(xlim=(-0.7, len(loads) - 0.3), ylim=(0, 1.15 * below.max() or 1))
    ax.set(title="Load per worker", xlabel="worker", ylabel="time, as Gflop of float64")
    ax.spines[["top", "right"]].set_visible(False)


def bench_figure(
    rows: Sequence[Mapping[str, Any]], numpy_gflops: Mapping[Any, float], shares: MixShares
) -> Figure:
    """Gflop/s by mix, in a panel for each size, with NumPy's rate as a line.

    Each row has a "size", a "mix" and its "gflops". A bar is coloured by the `shares` of its mix,
    and is grey if it has none. The figure is not known to pyplot, so it needs no display.
    """
    require_matplotlib()
    from matplotlib.figure import Figure

    if not rows:
        raise ValueError("there are no results to plot")
    sizes, mixes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("size", "mix"))
    columns = min(len(sizes), _PANELS_PER_ROW)
    lines = -(-len(sizes) // columns)
    inches = max(6, 0.8 + columns * (0.5 + 0.42 * len(mixes))), 0.6 + 3.4 * lines
    figure = Figure(inches, dpi=150, layout="constrained")
    axes = figure.subplots(lines, columns, sharey=True, squeeze=False)
    for ax, size in zip(axes.flat, sizes, strict=False):
        rates = {row["mix"]: row["gflops"] for row in rows if row["size"] == size}
        _bench_panel(ax, mixes, rates, numpy_gflops.get(size), shares)
        ax.set_title(f"n = {size}")
    for ax in axes.flat[len(sizes) :]:
        ax.remove()
    for ax in axes[:, 0]:
        ax.set_ylabel("Gflop/s")
    highest = max([*(row["gflops"] for row in rows), *(numpy_gflops.get(n) or 0 for n in sizes)])
    axes[0, 0].set_ylim(0, 1.1 * highest or 1)
    _shared_legend(figure)
    return figure


def _bench_panel(
    ax: Axes,
    mixes: Sequence[str],
    rates: Mapping[str, float],
    baseline: float | None,
    shares: MixShares,
) -> None:
    for mix, rate in rates.items():
        at, below = mixes.index(mix), 0.0
        for name, share in shares.get(mix, {"other": 1.0}).items():
            ax.bar(at, share * rate, 0.75, bottom=below, color=legend.colour(name), label=name)
            below += share * rate
        label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
        # On a patch of the background, as NumPy's line may pass through it.
        patch = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0.5}
        ax.annotate(
            label, (at, rate), (0, 3), textcoords="offset points", ha="center", size=8, bbox=patch
        )
    if baseline:
        ax.axhline(baseline, color=ax.xaxis.label.get_color(), linestyle="--", label="NumPy")
    ax.set_xticks(range(len(mixes)), mixes, rotation=45, ha="right", rotation_mode="anchor")
    spare = max(3 - len(mixes), 0) / 2
    ax.set_xlim(-0.6 - spare, len(mixes) - 0.4 + spare)
    ax.spines[["top", "right"]].set_visible(False)


def scaling_figure(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """The rate and the efficiency against the number of workers, from `bench --scaling`'s rows.

    A point is the fastest run, and its bar reaches down to the slowest.
    """
    require_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure((9, 4), dpi=150, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    unit, scale = ("Tflop/s", 1e3) if max(r["gflops"] for r in rows) >= 1e4 else ("Gflop/s", 1)
    ideal: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
    right.axhline(100, label="ideal", **ideal)
    curves: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        curves.setdefault(f"{row['mix']}, n = {row['base_size']:,} on one worker", []).append(row)
    for label, own in curves.items():
        counts, rates, shares = (
            np.array([row[key] for row in own]) for key in ("workers", "gflops", "efficiency")
        )
        lost = np.array([[1 - row["seconds"] / max(row["all_seconds"]), 0] for row in own]).T
        left.plot(counts, rates / shares / scale, **ideal)
        for ax, values in ((left, rates / scale), (right, 100 * shares)):
            ax.errorbar(counts, values, lost * values, marker="o", markersize=4, label=label)
            for at in zip(counts, values, strict=True) if len(curves) == 1 else ():
                style: dict[str, Any] = {"textcoords": "offset points", "va": "top", "size": 8}
                ax.annotate(f"{at[1]:,.1f}", at, (4, -5), **style)
        by_node = [(r["workers"], 100 * r["node_efficiency"]) for r in own if r["node_efficiency"]]
        if by_node and any(row["workers"] > row["nodes"] for row in own):
            colour = right.containers[-1][0].get_color()
            points, name = np.transpose(by_node), f"{own[0]['mix']}, against one node"
            right.plot(*points, "s:", color=colour, fillstyle="none", label=name)
    ticks = sorted({row["workers"] for row in rows})
    for ax in (left, right):
        ax.set(xscale="log", xlabel="workers", xlim=(0.75, ticks[-1] ** 1.08 / 0.75))
        ax.set_xticks(ticks, map(str, ticks))
        ax.spines[["top", "right"]].set_visible(False)
    left.set(yscale="log", ylabel=unit, title=f"{rows[0]['scaling'].capitalize()} scaling")
    low, high = left.get_ylim()
    left.set_ylim(low / 1.5, high * 1.5)
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    left.yaxis.set_major_formatter("{x:,g}")
    left.minorticks_off()
    right.set(ylabel="% of the ideal rate", title="Efficiency")
    right.set_ylim(0, 1.12 * right.dataLim.y1)
    handles, labels = right.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _shared_legend(figure: Figure) -> None:
    drawn = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    labels = {name: f"{name} tiles" for name in legend.FORMAT_NAMES} | {"NumPy": "NumPy"}
    shown = {label: drawn[name] for name, label in labels.items() if name in drawn}
    figure.legend(shown.values(), shown, loc="outside upper center", ncols=4, frameon=False)


def _legend_below(ax: Axes, labels: Mapping[str, str]) -> None:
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
