"""The HTML that notebooks show: no scripts, no style sheets, and the page's own text colour.

It keeps to the tags and styles that JupyterLab leaves in an untrusted notebook, so it has no SVG.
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
    shades, labels = legend.shades(table.codes, table.ranks), list(legend.COLOURS)
    nbytes, full, rows = int(table.bytes.sum()), 8 * math.prod(table.shape), []
    for label, count in legend.tile_counts(shades).items():
        cells = [f"{count:,}", text.size(int(table.bytes[shades == labels.index(label)].sum()))]
        rows.append(_LegendRow(label, count / shades.size, cells))
    return _render(
        "array",
        bound="" if table.exact else "at most ",
        nbytes=text.size(nbytes),
        tile_bytes=text.size(int(table.bytes.max())),
        factors=text.ranks(table.ranks),
        saving=f"{text.percent(nbytes / full)} of {text.size(full)}" if full else None,
        chunksize=tuple(map(max, table.chunks)),
        graph=f"{text.counted(shades.size, 'tile')} in {text.counted(n_layers, 'graph layer')}",
        dtype=dtype_name,
        rows=rows,
        picture=heatmap.draw(shades, table.chunks),
    )


def precision_map(shades: Codes) -> str:
    """A grid of formats and ranks, with every tile the same size."""
    counts = legend.tile_counts(shades)
    rows = [_LegendRow(label, n / shades.size, [f"{n:,}"]) for label, n in counts.items()]
    picture = heatmap.draw(shades, [[1] * n or [0] for n in shades.shape])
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
    times, flops = legend.activities(amounts), legend.total(amounts, "flops")
    activities = [_LegendRow(k, n / sum(times.values()), [f"{n:.3f} s"]) for k, n in times.items()]
    formats = []
    for name in legend.FORMAT_NAMES:
        done, kernel, sent = (amounts.get((q, name), 0) for q in ("flops", "kernel", "bytes"))
        if done or sent:
            cells = [text.flops(done), text.gflops(done, kernel), text.size(sent) if sent else ""]
            formats.append(_LegendRow(name, done / (flops or 1), cells))
    facts = [("wall time", f"{seconds:.3f} s")]
    if on_workers:
        facts.append(("on workers", f"{on_workers:.3f} s"))
    facts.append(("flops", text.flops(flops)))
    facts += text.profile_facts(amounts, error)
    return _render("profile", facts=facts, activities=activities, formats=formats)


def _render(name: str, **values: Any) -> str:
    return _environment().get_template(f"{name}.html.j2").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dask_gemm_mp.display"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(colour=legend.colour, percent=text.percent)
    return environment
