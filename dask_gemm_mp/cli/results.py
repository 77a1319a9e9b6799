"""The results of ``bench`` as a table, a JSON file and a plot."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask_gemm_mp.cli.cases import find_shares, is_mix
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.cli.sweep import BenchRow
from dask_gemm_mp.display import bench_plots, text


class _Column(NamedTuple):
    heading: str
    #: The key of the column's value in a row.
    key: str
    format_value: Callable[[Any], str]

    def format_cell(self, row: BenchRow) -> str:
        value = row[self.key]
        return "" if value is None else self.format_value(value)


_COLUMNS = (
    _Column("mix", "mix", str),
    _Column("workers", "workers", str),
    _Column("nodes", "nodes", str),
    _Column("grid", "grid", "{0[0]}x{0[1]}".format),
    _Column("n", "size", str),
    _Column("tiles", "chunks", str),
    _Column("seconds", "seconds", "{:.3f}".format),
    _Column("median", "median_seconds", "{:.3f}".format),
    _Column("spread", "spread", "{:.0%}".format),
    _Column("Gflop/s", "gflops", "{:.1f}".format),
    _Column("efficiency", "efficiency", "{:.1%}".format),
    _Column("by node", "node_efficiency", "{:.1%}".format),
    _Column("of BLAS", "share_of_blas", "{:.1%}".format),
    _Column("speed-up", "speedup", "{:.2f}".format),
    _Column("of ideal", "share_of_ideal", "{:.2f}".format),
    _Column("of NumPy", "share_of_numpy", "{:.2f}".format),
    _Column("bytes moved", "bytes_moved", text.size),
    _Column("error", "error", "{:.1e}".format),
    _Column("ran", "ran", str),
    _Column("ran on", "ran_on", str),
)
#: These columns differ between rows only in a scaling study. Other tables leave them out.
_SCALING_HEADINGS = ("workers", "nodes", "grid", "n", "tiles")
_PICTURE_FORMATS = ("png", "pdf", "svg")


def format_table(rows: Sequence[BenchRow]) -> str:
    """An empty line, a title and a table. A column that has no values is left out."""
    columns = [
        column for column in _COLUMNS if any(row.get(column.key) is not None for row in rows)
    ]
    if "scaling" not in rows[0]:
        columns = [column for column in columns if column.heading not in _SCALING_HEADINGS]
    lines = [[column.heading for column in columns]]
    for row in rows:
        lines.append([column.format_cell(row) for column in columns])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    table = [text.table_line(line, widths) for line in lines]
    return "\n".join(["", _format_title(rows[0]), *table])


def _format_title(row: BenchRow) -> str:
    product = "AB + C" if row["with_c"] else "AB"
    if "scaling" in row:
        return f"{row['scaling'].capitalize()} scaling of {product}"
    title = (
        f"{product}, n = {row['size']}, tiles of {row['chunks']}, "
        f"grid {row['grid'][0]}x{row['grid'][1]}; "
        f"NumPy in float64 on this host: {row['numpy_gflops']:.1f} Gflop/s"
    )
    if row["numpy_size"] != row["size"]:
        title += f" (capped at n = {row['numpy_size']})"
    return title


def save_json(document: object, file: ResultFile) -> None:
    with file.write() as draft, open(draft, "w") as stream:
        print(json.dumps(document, indent=2), file=stream)


def save_plot(rows: Sequence[BenchRow], file: ResultFile) -> None:
    if "scaling" in rows[0]:
        figure = bench_plots.scaling_figure(rows)
    else:
        numpy_gflops = {row["size"]: row["numpy_gflops"] for row in rows}
        shares = {row["mix"]: _find_bar_shares(row) for row in rows}
        figure = bench_plots.bench_figure(rows, numpy_gflops, shares)
    with file.write() as draft:
        figure.savefig(draft, format=find_picture_format(file.path))


def _find_bar_shares(row: BenchRow) -> Mapping[str, float]:
    """The share of a row's bar that each format colours: by tiles for a mix, else by flops."""
    if is_mix(row["tol"] or row["mix"]):
        return find_shares(row["mix"])
    total = sum(row["flops"].values())
    return {name: flops / total for name, flops in row["flops"].items()}


def find_picture_format(path: str) -> str:
    extension = os.path.splitext(path)[1].lower().removeprefix(".")
    if extension not in _PICTURE_FORMATS:
        raise ValueError(f"cannot tell what to draw to {path}; end its name in .png, .pdf or .svg")
    return extension
