"""``dask-gemm-mp pairs``: the pairs of rows that matter, from files to a file."""

from __future__ import annotations

import time
from typing import Any

import click

from dask_gemm_mp.array.labels import labels_of
from dask_gemm_mp.cli import connect, flags
from dask_gemm_mp.cli.input_files import InputFile, open_for_pairs
from dask_gemm_mp.cli.pairs_file import PairsFile
from dask_gemm_mp.cli.printing import show
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.cli.results import save_json
from dask_gemm_mp.display import text
from dask_gemm_mp.pairs.driver import pairs as find_pairs
from dask_gemm_mp.pairs.rows import METRICS
from dask_gemm_mp.storage.load import as_array


def pair_files(
    files: list[InputFile], output: PairsFile, chunks: int | None, **options: Any
) -> dict[str, Any]:
    """Write ``pairs(*files, **options)`` to `output`, and return the facts of the run."""
    start = time.perf_counter()
    operands = []
    for file in files:
        array = as_array(file.opened, chunks)
        operands.append(array.T if file.transposed else array)
    found = find_pairs(*operands, **options)
    row_labels, _ = labels_of(operands[0])
    column_labels, _ = labels_of(operands[-1])
    output.write(found, row_labels, column_labels)
    return {
        "pairs": int(found.nnz),
        "shape": [int(side) for side in found.shape],
        "dtype": found.dtype.name,
        "seconds": time.perf_counter() - start,
    }


def _describe(output: str, facts: dict[str, Any]) -> list[tuple[str, str]]:
    count = text.format_count(facts["pairs"], "pair")
    rows, columns = facts["shape"]
    return [
        ("wrote", f"{output}: {count} of {rows} x {columns}, {facts['dtype']}"),
        ("time", f"{facts['seconds']:.2f} s, with reading and writing"),
    ]


@click.command()
@click.argument("x")
@click.argument("y", required=False)
@click.option("-o", "--output", required=True, metavar="FILE", help="A sparse .npz or a .csv.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output, JSON file or report.")
@click.option(
    "--metric",
    type=click.Choice(METRICS),
    default="dot",
    help="The value of a pair of rows. By default their dot product.",
)
@click.option("--above", type=flags.NUMBER, help="Keep the values that are at least this.")
@click.option("--top", type=flags.POSITIVE, metavar="N", help="Keep the N largest of each row.")
@click.option("--absolute", is_flag=True, help="Judge values by their magnitudes.")
@click.option("--transpose-x", is_flag=True, help="Compare the columns of X.")
@click.option("--transpose-y", is_flag=True, help="Compare the columns of Y.")
@flags.labels
@flags.chunks
@flags.cluster
@click.option("--json", "json_path", metavar="FILE", help="Save the facts of the run as JSON.")
@flags.report
def pairs(
    x: str,
    y: str | None,
    transpose_x: bool,
    transpose_y: bool,
    output: str,
    overwrite: bool,
    json_path: str | None,
    report: str | None,
    chunks: int | None,
    **values: Any,
) -> None:
    """Write the pairs of rows that have the largest values.

    It compares each row of X with each row of Y, or without Y with each other row of X. X and Y
    are any files that `multiply` reads.
    """
    if values["above"] is None and values["top"] is None:
        raise click.UsageError("say which pairs to keep, with --above, --top or both")
    if transpose_y and y is None:
        raise click.UsageError("--transpose-y needs a second file; use --transpose-x")
    flags.refuse_reuse("--output", output, x, y)
    flags.refuse_reuse("--json", json_path, output, x, y)
    flags.refuse_reuse("--report", report, output, json_path, x, y)
    cluster_flags = flags.take_cluster(values)
    labels = flags.take_labels(values)
    json_file = None if json_path is None else ResultFile(json_path, overwrite)
    report_file = None if report is None else ResultFile(report, overwrite)

    def open_files() -> tuple[list[InputFile], PairsFile]:
        connect.check_report(report_file)
        if json_file is not None:
            json_file.check()
        target = PairsFile(output, overwrite)
        return open_for_pairs(x, y, transpose_x, transpose_y, labels), target

    with cluster_flags.prepare_and_connect(open_files) as (client, (files, target)):
        show(connect.describe(client))
        with connect.record_report(report_file):
            facts = pair_files(files, target, chunks, device=cluster_flags.device, **values)
        show(_describe(output, facts))
        if json_file is not None:
            save_json(values | facts, json_file)
        if report is not None:
            show([("report", report)])
