"""The HTML that notebooks show.

It keeps to the tags and styles that JupyterLab leaves in an untrusted notebook, so it has no
scripts, style sheets or SVG. Its text takes the colour of the page.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from dask_gemm_mp.display import heatmap, legend, text
from dask_gemm_mp.tile.formats import Codes

if TYPE_CHECKING:
    from dask_gemm_mp.tile.table import TileTable


class _LegendRow(NamedTuple):
    """A line of a legend."""

    label: str
    share: float
    cells: Sequence[str]


def array(table: TileTable, dtype_name: str, n_layers: int) -> str:
    """A matrix with these tiles, laid out like dask.array's own repr."""
    shades = legend.shades(table.codes, table.ranks)
    labels = list(legend.COLOURS)
    rows = []
    for label, count in legend.tile_counts(shades).items():
        has_label = shades == labels.index(label)
        size = text.size(int(table.bytes[has_label].sum()))
        rows.append(_LegendRow(label, count / shades.size, [f"{count:,}", size]))
    nbytes = int(table.bytes.sum())
    float64_bytes = 8 * math.prod(table.shape)
    saving = None
    if float64_bytes:
        saving = f"{text.percent(nbytes / float64_bytes)} of {text.size(float64_bytes)}"
    tile_count = text.format_count(shades.size, "tile")
    layer_count = text.format_count(n_layers, "graph layer")
    return _render(
        "array",
        bound="" if table.is_settled else "at most ",
        nbytes=text.size(nbytes),
        tile_bytes=text.size(int(table.bytes.max())),
        factors=text.ranks(table.ranks),
        saving=saving,
        chunksize=tuple(map(max, table.chunks)),
        graph=f"{tile_count} in {layer_count}",
        dtype=dtype_name,
        rows=rows,
        picture=heatmap.draw(shades, table.chunks),
    )


def precision_map(shades: Codes) -> str:
    """A grid of formats and ranks, with every tile the same size."""
    counts = legend.tile_counts(shades)
    rows = [_LegendRow(label, n / shades.size, [f"{n:,}"]) for label, n in counts.items()]
    # An axis without tiles is drawn as one empty tile.
    chunks = [[1] * tiles if tiles else [0] for tiles in shades.shape]
    picture = heatmap.draw(shades, chunks)
    return _render("map", rows=rows, picture=picture)


def plan(
    facts: Sequence[tuple[str, str]],
    flops: Mapping[str, float],
    codes: Codes,
    chunks: Sequence[Sequence[int]],
) -> str:
    """A plan: its facts, its flops by format, and the map of its result."""
    total = sum(flops.values())
    rows = [_LegendRow(name, n / total, [text.flops(n)]) for name, n in flops.items() if n]
    return _render("plan", facts=facts, rows=rows, picture=heatmap.draw(codes, chunks))


def profile(
    amounts: legend.Amounts, seconds: float, error: float | None, on_workers: float = 0.0
) -> str:
    """What ran: overall facts, the time by activity, and the work by format.

    `on_workers` is the part of `seconds` that the activities share, if that is not all of it.
    """
    facts = [("wall time", f"{seconds:.3f} s")]
    if on_workers:
        facts.append(("on workers", f"{on_workers:.3f} s"))
    facts.append(("flops", text.flops(legend.total(amounts, "flops"))))
    facts += text.profile_facts(amounts, error)
    return _render(
        "profile", facts=facts, activities=_list_activities(amounts), formats=_list_formats(amounts)
    )


def _list_activities(amounts: legend.Amounts) -> list[_LegendRow]:
    times = legend.activities(amounts)
    total = sum(times.values())
    return [
        _LegendRow(activity, seconds / total, [f"{seconds:.3f} s"])
        for activity, seconds in times.items()
    ]


def _list_formats(amounts: legend.Amounts) -> list[_LegendRow]:
    """A row for each format in which anything was multiplied or sent."""
    total_flops = legend.total(amounts, "flops")
    rows = []
    for name in legend.FORMAT_NAMES:
        flops = amounts.get(("flops", name), 0)
        seconds = amounts.get(("kernel", name), 0)
        sent = amounts.get(("bytes", name), 0)
        if flops or sent:
            share = flops / total_flops if total_flops else 0.0
            size = text.size(sent) if sent else ""
            cells = [text.flops(flops), text.gflops(flops, seconds), size]
            rows.append(_LegendRow(name, share, cells))
    return rows


def _render(name: str, **values: Any) -> str:
    return _get_environment().get_template(f"{name}.html.j2").render(values)


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dask_gemm_mp.display"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(colour=legend.colour, percent=text.percent)
    return environment
