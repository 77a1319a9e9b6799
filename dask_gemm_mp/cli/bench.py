"""``dask-gemm-mp bench``: times precision mixes beside NumPy, or on more and more workers."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

import click
from distributed import Client

from dask_gemm_mp.cli import connect, flags, limits, results
from dask_gemm_mp.cli.cases import (
    BASELINE,
    INTEGERS,
    PURE,
    Arithmetic,
    Case,
    Percent,
    Study,
    parse_size,
)
from dask_gemm_mp.cli.printing import show
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.cli.sweep import Sweep, warm_up
from dask_gemm_mp.display import plots, text
from dask_gemm_mp.runtime.workers import find_hosts, find_workers

MIXES = ("100D:0S", "80D:20S", "50D:50S", "20D:80S", "0D:100S")
#: The rows of a run that names none.
_DEFAULT_ROWS = (*MIXES, INTEGERS, 1e-3)

#: Without ``--repeat``, the sizes share this time for their rounds.
_SECONDS = 50.0
_LIST_OPTIONS = ("--mix", "--size", "--tol")


class _ListsAfterOptions(click.Command):
    """A command that reads ``--mix A B`` as ``--mix A --mix B``, which click cannot do itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in _LIST_OPTIONS and expanded[-1] != option:
                expanded.append(option)
            expanded.append(word)
        return super().parse_args(ctx, expanded)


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
    help="Formats or mixes, such as float16 or 80D:20S. With --scaling, 0D:100S by default.",
)
@click.option(
    "--tol",
    type=flags.TOLERANCE,
    multiple=True,
    metavar="TOL...",
    help="Time float64 operands under these relative errors.",
)
@click.option("--integers", is_flag=True, help="Time the exact product of int8 matrices.")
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
    """Time products of random matrices beside NumPy, or run a scaling study.

    By default the rows are the paper's five mixes, --integers and --tol 1e-3.
    """
    flags.refuse_reuse("--report", report, json_path, plot)
    flags.refuse_reuse("--plot", plot, json_path)
    cluster_flags = flags.take_cluster(values)
    sizes = values.pop("size")
    asked = _choose_arithmetic(
        values.pop("mix"), values.pop("integers"), values.pop("tol"), values["scaling"]
    )
    study = Study(asked, device=cluster_flags.device, **values)
    json_file = None if json_path is None else ResultFile(json_path, overwrite)
    plot_file = None if plot is None else ResultFile(plot, overwrite)
    report_file = None if report is None else ResultFile(report, overwrite)

    def check_files() -> None:
        """Raise now what saving would raise after the run."""
        if plot_file is not None:
            plots.require_matplotlib()
            results.find_picture_format(plot_file.path)
        for file in (json_file, plot_file):
            if file is not None:
                file.check()
        connect.check_report(report_file)

    with cluster_flags.prepare_and_connect(check_files) as (client, _):
        show(connect.describe(client))
        sweeps = _set_up(client, study, sizes)
        with connect.record_report(report_file) as tables:
            tables.extend(_run_sweeps(study, sweeps, json_file, plot_file))


def _choose_arithmetic(
    mixes: Sequence[str], integers: bool, tols: Sequence[float], scaling: str | None
) -> tuple[Arithmetic, ...]:
    """The products that get a row, each once, with the defaults filled in."""
    asked: list[Arithmetic] = [*mixes, *([INTEGERS] if integers else []), *tols]
    if not asked:
        return (PURE["float32"],) if scaling else _DEFAULT_ROWS
    if not mixes and not scaling:
        asked.insert(0, BASELINE)
    return tuple(dict.fromkeys(asked))


def _set_up(client: Client, study: Study, sizes: Sequence[int | Percent]) -> list[Sweep]:
    """Lay out the cases of each size, print what limits them, and warm up."""
    workers = find_workers(study.device)
    host_of = find_hosts(client)
    names_by_host: dict[object, list[Hashable]] = {}
    for name in workers.names:
        names_by_host.setdefault(host_of[name], []).append(name)
    nodes = list(names_by_host.values())

    cases_by_size: list[list[Case]] = []
    for size in sizes:
        cases = study.make_cases(size, nodes, workers.machine.memory)
        if cases not in cases_by_size:
            cases_by_size.append(cases)
    largest = max((cases[-1] for cases in cases_by_size), key=lambda case: case.size)

    rates = limits.measure(client, study.device, largest)
    show(limits.describe(rates, largest))
    for cases in cases_by_size:
        show(limits.diagnose(study, cases, rates, workers))
    warm_up(client, study, largest)
    return [Sweep(client, study, cases, rates) for cases in cases_by_size]


def _run_sweeps(
    study: Study,
    sweeps: Sequence[Sweep],
    json_file: ResultFile | None,
    plot_file: ResultFile | None,
) -> list[str]:
    """Run each sweep and print its table, even after a failure. Return the tables."""
    tables = []
    for sweep in sweeps:
        start = time.perf_counter()
        try:
            for case in sweep.run(_SECONDS / len(sweeps)):
                progress = _describe_progress(study, sweep, case, time.perf_counter() - start)
                # A job may be killed at any moment, so a result is saved before it is announced.
                rows = [row for each in sweeps for row in each.make_rows()]
                if rows and json_file is not None:
                    results.save_json(rows, json_file)
                if progress is None:
                    continue
                if rows and plot_file is not None:
                    results.save_plot(rows, plot_file)
                show([("progress", progress)])
        finally:
            if rows := sweep.make_rows():
                tables.append(results.format_table(rows))
                click.echo(tables[-1])
    return tables


def _describe_progress(study: Study, sweep: Sweep, case: Case, elapsed: float) -> str | None:
    """The line to print now that `case` has run, if any.

    A scaling study prints a line for each run. Any other prints one at the end of each round.
    """
    runs = sweep.runs[case]
    line = f"round {len(runs)} {elapsed:6.1f} s"
    if study.scaling:
        seconds = runs[-1].seconds
        workers = text.format_count(len(case.workers), "worker")
        return (
            f"{line}  {case.label}, n = {case.size} on {workers}: "
            f"{seconds:.3f} s, {2e-9 * case.size**3 / seconds:.1f} Gflop/s"
        )
    ends_round = all(len(other) == len(runs) for other in sweep.runs.values())
    return line if ends_round else None
