"""The figures of ``dask-gemm-mp bench``. They are not known to pyplot, so they need no display."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_gemm_mp.display import legend
from dask_gemm_mp.display.plots import require_matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_PER_ROW = 4
_IDEAL_STYLE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}

#: Results of ``bench``, with the keys that docs/cli.md lists for JSON.
Rows = Sequence[Mapping[str, Any]]
#: For each mix, the fraction of its tiles by format name.
MixShares = Mapping[str, Mapping[str, float]]


def bench_figure(rows: Rows, numpy_gflops: Mapping[int, float], shares: MixShares) -> Figure:
    """Gflop/s by mix, in a panel for each size, with NumPy's rate as a line.

    Each row has a "size", a "mix" and its "gflops". A bar is coloured by the `shares` of its mix,
    and is grey if it has none.
    """
    require_matplotlib()
    from matplotlib.figure import Figure

    if not rows:
        raise ValueError("there are no results to plot")
    sizes = list(dict.fromkeys(row["size"] for row in rows))
    mixes = list(dict.fromkeys(row["mix"] for row in rows))
    panel_columns = min(len(sizes), _PANELS_PER_ROW)
    panel_rows = math.ceil(len(sizes) / panel_columns)
    width = max(6, 0.8 + panel_columns * (0.5 + 0.42 * len(mixes)))
    height = 0.6 + 3.4 * panel_rows
    figure = Figure((width, height), dpi=150, layout="constrained")
    axes = figure.subplots(panel_rows, panel_columns, sharey=True, squeeze=False)

    for ax, size in zip(axes.flat, sizes, strict=False):
        rates = {row["mix"]: row["gflops"] for row in rows if row["size"] == size}
        _draw_panel(ax, mixes, rates, numpy_gflops.get(size), shares)
        ax.set_title(f"n = {size}")
    for ax in axes.flat[len(sizes) :]:
        ax.remove()
    for ax in axes[:, 0]:
        ax.set_ylabel("Gflop/s")

    highest_bar = max(row["gflops"] for row in rows)
    highest_line = max(numpy_gflops.get(size) or 0 for size in sizes)
    axes[0, 0].set_ylim(0, 1.1 * max(highest_bar, highest_line) or 1)
    _add_shared_legend(figure)
    return figure


def _draw_panel(
    ax: Axes,
    mixes: Sequence[str],
    rates: Mapping[str, float],
    numpy_rate: float | None,
    shares: MixShares,
) -> None:
    # Each bar's label lies on a patch of the background, as NumPy's line may pass through it.
    patch = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0.5}
    for mix, rate in rates.items():
        x = mixes.index(mix)
        below = 0.0
        for name, share in shares.get(mix, {"other": 1.0}).items():
            ax.bar(x, share * rate, 0.75, bottom=below, color=legend.colour(name), label=name)
            below += share * rate
        label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
        ax.annotate(
            label, (x, rate), (0, 3), textcoords="offset points", ha="center", size=8, bbox=patch
        )
    if numpy_rate:
        ax.axhline(numpy_rate, color=ax.xaxis.label.get_color(), linestyle="--", label="NumPy")
    ax.set_xticks(range(len(mixes)), mixes, rotation=45, ha="right", rotation_mode="anchor")
    # The panel has room for at least three bars, so that a single one does not fill it.
    margin = max(3 - len(mixes), 0) / 2
    ax.set_xlim(-0.6 - margin, len(mixes) - 0.4 + margin)
    ax.spines[["top", "right"]].set_visible(False)


def _add_shared_legend(figure: Figure) -> None:
    """Add one legend for all panels, with each format that any of them shows."""
    handle_of: dict[str, Any] = {}
    for ax in figure.axes:
        handles, names = ax.get_legend_handles_labels()
        handle_of.update(zip(names, handles, strict=True))
    labels = {name: f"{name} tiles" for name in legend.FORMAT_NAMES}
    labels["NumPy"] = "NumPy"
    shown = {label: handle_of[name] for name, label in labels.items() if name in handle_of}
    figure.legend(shown.values(), shown, loc="outside upper center", ncols=4, frameon=False)


def scaling_figure(rows: Rows) -> Figure:
    """The rate and the efficiency against the number of workers, from `bench --scaling`'s rows.

    A point is the fastest run, and its bar reaches down to the slowest.
    """
    require_matplotlib()
    from matplotlib.figure import Figure

    figure = Figure((9, 4), dpi=150, layout="constrained")
    rate_ax, efficiency_ax = figure.subplots(1, 2, sharex=True)
    in_tflops = max(row["gflops"] for row in rows) >= 1e4
    gflops_per_unit = 1e3 if in_tflops else 1
    curves: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        label = f"{row['mix']}, n = {row['base_size']:,} on one worker"
        curves.setdefault(label, []).append(row)

    efficiency_ax.axhline(100, label="ideal", **_IDEAL_STYLE)
    for label, steps in curves.items():
        workers = np.array([step["workers"] for step in steps])
        rates = np.array([step["gflops"] for step in steps]) / gflops_per_unit
        efficiencies = np.array([step["efficiency"] for step in steps])
        rate_ax.plot(workers, rates / efficiencies, **_IDEAL_STYLE)
        _draw_curve(rate_ax, steps, rates, label, with_numbers=len(curves) == 1)
        colour = _draw_curve(
            efficiency_ax, steps, 100 * efficiencies, label, with_numbers=len(curves) == 1
        )
        _draw_node_efficiency(efficiency_ax, steps, colour)

    ticks = sorted({row["workers"] for row in rows})
    for ax in (rate_ax, efficiency_ax):
        ax.set(xscale="log", xlabel="workers", xlim=(0.75, ticks[-1] ** 1.08 / 0.75))
        ax.set_xticks(ticks, map(str, ticks))
        ax.spines[["top", "right"]].set_visible(False)
    rate_ax.set_title(f"{rows[0]['scaling'].capitalize()} scaling")
    _format_rate_axis(rate_ax, unit="Tflop/s" if in_tflops else "Gflop/s")
    efficiency_ax.set(ylabel="% of the ideal rate", title="Efficiency")
    efficiency_ax.set_ylim(0, 1.12 * efficiency_ax.dataLim.y1)
    handles, labels = efficiency_ax.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_curve(ax: Axes, steps: Rows, values: np.ndarray, label: str, with_numbers: bool) -> Any:
    """Draw a value for each step, with a bar down to its slowest run. Return the curve's colour."""
    workers = [step["workers"] for step in steps]
    lost_in_slowest = np.array([1 - step["seconds"] / max(step["all_seconds"]) for step in steps])
    down = lost_in_slowest * values
    up = np.zeros(len(steps))
    drawn = ax.errorbar(workers, values, [down, up], marker="o", markersize=4, label=label)
    if with_numbers:
        for x, y in zip(workers, values, strict=True):
            ax.annotate(f"{y:,.1f}", (x, y), (4, -5), textcoords="offset points", va="top", size=8)
    return drawn.lines[0].get_color()


def _draw_node_efficiency(ax: Axes, steps: Rows, colour: Any) -> None:
    # With one worker on each node, this curve would repeat the efficiency against one worker.
    if all(step["workers"] <= step["nodes"] for step in steps):
        return
    on_several_nodes = [step for step in steps if step["node_efficiency"]]
    if on_several_nodes:
        workers = [step["workers"] for step in on_several_nodes]
        percentages = [100 * step["node_efficiency"] for step in on_several_nodes]
        label = f"{steps[0]['mix']}, against one node"
        ax.plot(workers, percentages, "s:", color=colour, fillstyle="none", label=label)


def _format_rate_axis(ax: Axes, unit: str) -> None:
    from matplotlib.ticker import LogLocator

    ax.set(yscale="log", ylabel=unit)
    low, high = ax.get_ylim()
    ax.set_ylim(low / 1.5, high * 1.5)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.minorticks_off()
