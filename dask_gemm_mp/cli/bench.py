"""``dask-gemm-mp bench``: times precision mixes beside NumPy, or on more and more workers."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import click
from distributed import Client

from dask_gemm_mp.cli import connect, flags, limits
from dask_gemm_mp.cli.cases import BASELINE, PURE, Percent, Study, parse_size, shares
from dask_gemm_mp.cli.printing import show
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.cli.sweep import BenchRow, Sweep, warm_up
from dask_gemm_mp.display import plots, text
from dask_gemm_mp.runtime.workers import find_workers, hosts

MIXES = ("100D:0S", "80D:20S", "50D:50S", "20D:80S", "0D:100S")

#: Without ``--repeat``, the sizes share this time for their rounds.
_SECONDS = 50.0
#: Each heading of the tables, with the key in a row and how to write its value.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "mix": ("mix", str),
    "workers": ("workers", str),
    "nodes": ("nodes", str),
    "grid": ("grid", "{0[0]}x{0[1]}".format),
    "n": ("size", str),
    "tiles": ("chunks", str),
    "seconds": ("seconds", "{:.3f}".format),
    "median": ("median_seconds", "{:.3f}".format),
    "spread": ("spread", "{:.0%}".format),
    "Gflop/s": ("gflops", "{:.1f}".format),
    "efficiency": ("efficiency", "{:.1%}".format),
    "by node": ("node_efficiency", "{:.1%}".format),
    "of BLAS": ("share_of_blas", "{:.1%}".format),
    "speed-up": ("speedup", "{:.2f}".format),
    "of ideal": ("share_of_ideal", "{:.2f}".format),
    "of NumPy": ("share_of_numpy", "{:.2f}".format),
    "bytes moved": ("bytes_moved", text.size),
    "error": ("error", "{:.1e}".format),
    "ran": ("ran", str),
}
#: These are the same in all rows, unless workers are compared.
_OF_A_STEP = ("workers", "nodes", "grid", "n", "tiles")
_PICTURES = ("png", "pdf", "svg")


def _save(
    rows: Sequence[BenchRow], json_file: ResultFile | None, plot_file: ResultFile | None
) -> None:
    if json_file is not None and rows:
        with json_file.write() as draft, open(draft, "w") as file:
            print(json.dumps(rows, indent=2), file=file)
    if plot_file is not None and rows:
        figure = plots.scaling_figure(rows) if "scaling" in rows[0] else _mixes_figure(rows)
        with plot_file.write() as draft:
            figure.savefig(draft, format=_picture_format(plot_file.path))


def _mixes_figure(rows: Sequence[BenchRow]) -> Any:
    def colours(row: BenchRow) -> Mapping[str, float]:
        if not row["tol"]:
            return shares(row["mix"])
        return {name: n / sum(row["flops"].values()) for name, n in row["flops"].items()}

    numpy_gflops = {row["size"]: row["numpy_gflops"] for row in rows}
    return plots.bench_figure(rows, numpy_gflops, {row["mix"]: colours(row) for row in rows})


def _picture_format(path: str) -> str:
    extension = os.path.splitext(path)[1].lower().removeprefix(".")
    if extension not in _PICTURES:
        raise ValueError(f"cannot tell what to draw to {path}; end its name in .png, .pdf or .svg")
    return extension


class _ListsAfterOptions(click.Command):
    """Reads ``--mix A B`` as ``--mix A --mix B``, which click cannot; likewise other lists."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in ("--mix", "--size", "--tol") and spelled[-1] != option:
                spelled.append(option)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


@click.command(cls=_ListsAfterOptions)
@click.option(
    "--size",
    type=flags.Parsed("size", parse_size),
    multiple=True,
    default=["4096"],
    metavar="N...",
    help="The sides of the matrices, or shares of memory such as 40%. By default 4096.",
)
@flags.chunks
@click.option(
    "--mix",
    type=flags.MIX,
    multiple=True,
    metavar="MIX...",
    help=f"Formats or mixes. By default {' '.join(MIXES)}, or 0D:100S with --scaling.",
)
@click.option(
    "--tol",
    type=flags.TOLERANCE,
    multiple=True,
    metavar="TOL...",
    help="Time float64 operands under these relative errors.",
)
@click.option("--with-c", is_flag=True, help="Time AB + C, as the paper does.")
@click.option("--grid", type=flags.GRID, metavar="PxQ", help="Use this grid of the workers.")
@click.option(
    "--repeat",
    type=flags.POSITIVE,
    metavar="N",
    help="The runs of each product. By default as many as fit in a minute.",
)
@click.option(
    "--scaling",
    type=click.Choice(["weak", "strong"]),
    help="Run on 1, 4, 16, ... workers. --size is for one, and grows with them if weak.",
)
@click.option("--json", "json_path", metavar="FILE", help="Save the rows as JSON.")
@click.option("--plot", metavar="FILE", help="Draw the rates, as PNG, PDF or SVG.")
@click.option("--overwrite", is_flag=True, help="Replace an existing JSON file, plot or report.")
@flags.cluster
@flags.report
def bench(
    json_path: str | None, plot: str | None, report: str | None, overwrite: bool, **values: Any
) -> None:
    """Time products of random matrices: mixes beside NumPy, or a scaling study."""
    flags.refuse_reuse("--report", report, json_path, plot)
    flags.refuse_reuse("--plot", plot, json_path)
    where = flags.take_cluster(values)
    sizes, mixes, tols = map(values.pop, ("size", "mix", "tol"))
    if not mixes and values["scaling"]:
        mixes = [] if tols else [PURE["float32"]]
    elif not mixes:
        mixes = [BASELINE] if tols else MIXES
    study = Study(tuple(dict.fromkeys([*mixes, *tols])), device=where.device, **values)

    json_file = None if json_path is None else ResultFile(json_path, overwrite)
    plot_file = None if plot is None else ResultFile(plot, overwrite)
    report_file = None if report is None else ResultFile(report, overwrite)

    def prepare() -> None:
        """Raise now what saving would raise after the run."""
        if plot is not None:
            plots.require_matplotlib()
            _picture_format(plot)
        for file in (json_file, plot_file):
            if file is not None:
                file.check()
        connect.check_report(report_file)

    with where.prepared(prepare) as (client, _):
        show(connect.describe(client))
        sweeps = _set_up(client, study, sizes)
        with connect.reporting(report_file) as tables:
            for sweep in sweeps:
                try:
                    # A job may be killed at any moment, so each result is saved at once.
                    for is_shown in _showing_progress(study, sweep, _SECONDS / len(sweeps)):
                        rows = [row for each in sweeps for row in each.rows()]
                        _save(rows, json_file, plot_file if is_shown else None)
                finally:
                    if rows := sweep.rows():
                        tables.append(_table(rows))
                        click.echo(tables[-1])


def _set_up(client: Client, study: Study, sizes: Sequence[int | Percent]) -> list[Sweep]:
    """Lay out the cases of each size, print what limits them, and warm up."""
    workers, host_of = find_workers(study.device), hosts(client)
    nodes: dict[object, list[Hashable]] = {}
    for name in workers.names:
        nodes.setdefault(host_of[name], []).append(name)
    memory = workers.machine.memory
    by_size = dict.fromkeys(tuple(study.cases(n, list(nodes.values()), memory)) for n in sizes)
    largest = max((cases[-1] for cases in by_size), key=lambda case: case.size)
    rates = limits.measure(client, study.device, largest)
    show(limits.describe(rates, largest))
    for cases in by_size:
        show(limits.verdicts(study, cases, rates, workers))
    warm_up(client, study, largest)
    return [Sweep(client, study, cases, rates) for cases in by_size]


def _showing_progress(study: Study, sweep: Sweep, seconds: float) -> Iterator[bool]:
    """Run `sweep`, with a line for each run of a scaling study, and else for each round.

    After each run it yields whether a line follows, so that what is shown has been saved.
    """
    start = time.perf_counter()
    for case in sweep.run(seconds):
        runs = sweep.runs[case]
        line = f"round {len(runs)} {time.perf_counter() - start:6.1f} s"
        if study.scaling:
            line += (
                f"  {case.label}, n = {case.size} on {text.counted(len(case.workers), 'worker')}: "
                f"{runs[-1].seconds:.3f} s, {2e-9 * case.size**3 / runs[-1].seconds:.1f} Gflop/s"
            )
        ends_round = all(len(other) == len(runs) for other in sweep.runs.values())
        yield (is_shown := bool(study.scaling) or ends_round)
        if is_shown:
            show([("progress", line)])


def _table(rows: Sequence[BenchRow]) -> str:
    first = rows[0]
    product = "AB + C" if first["with_c"] else "AB"
    columns = {h: c for h, c in _COLUMNS.items() if any(row.get(c[0]) is not None for row in rows)}
    if "scaling" in first:
        title = f"{first['scaling'].capitalize()} scaling of {product}"
    else:
        columns = {heading: c for heading, c in columns.items() if heading not in _OF_A_STEP}
        is_capped = first["numpy_size"] != first["size"]
        title = (
            f"{product}, n = {first['size']}, tiles of {first['chunks']}, "
            f"grid {first['grid'][0]}x{first['grid'][1]}; "
            f"NumPy in float64 on this host: {first['numpy_gflops']:.1f} Gflop/s"
        ) + is_capped * f" (capped at n = {first['numpy_size']})"
    cells = ([("" if r[k] is None else write(r[k])) for k, write in columns.values()] for r in rows)
    lines = [[*columns], *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(["", title, *(text.table_line(line, widths) for line in lines)])
