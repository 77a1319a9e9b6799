"""Options that several commands share.

Values go through the library's own checks as they are parsed, so a wrong one starts no cluster.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import Any

import click

from dask_gemm_mp.cli.connect import ClusterFlags
from dask_gemm_mp.launch.cluster import check_memory_limit
from dask_gemm_mp.product.options import ProductOptions, check_tol
from dask_gemm_mp.storage.readers import Labels
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import parse_format

POSITIVE = click.IntRange(min=1)


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value that a function makes from text, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _make_text_type(name: str, check: Callable[[str], object]) -> Parsed:
    """An option type whose text stays as it is, unless `check` refuses it."""

    def parse(text: str) -> str:
        check(text)
        return text

    return Parsed(name, parse)


def _check_mix(text: str) -> None:
    if maps.resolve(text, (1, 1)).item() == parse_format("zero").code:
        raise ValueError("the format 'zero' would drop every tile")


def _parse_finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


def _parse_grid(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*[xX×,]\s*([1-9]\d*)\s*", text)
    if match is None:
        raise ValueError(f"{text!r} is not two positive integers, as in 8x8")
    return int(match[1]), int(match[2])


MIX = _make_text_type("mix", _check_mix)
MEMORY = _make_text_type("size", check_memory_limit)
NUMBER = Parsed("number", _parse_finite)
GRID = Parsed("PxQ", _parse_grid)
TOLERANCE = Parsed("number", lambda text: check_tol(float(text)))


def _combine(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that adds several options, which the help then lists in this order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


chunks = click.option(
    "--chunks",
    type=POSITIVE,
    metavar="N",
    help="The side of a tile. By default a store's own, else a size that runs fast.",
)
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="Where products run. By default on GPUs if there are any.",
)
report = click.option("--report", metavar="FILE", help="Save Dask's performance report, as HTML.")
transposes = _combine(
    click.option("--transpose-a", is_flag=True, help="Use the transpose of A."),
    click.option("--transpose-b", is_flag=True, help="Use the transpose of B."),
)
labels = _combine(
    click.option(
        "--header/--no-header", default=None, help="Whether tables start with a row of names."
    ),
    click.option(
        "--index/--no-index", default=None, help="Whether tables start with a column of names."
    ),
    click.option(
        "--index-columns",
        type=click.IntRange(min=2),
        metavar="N",
        help="Tables start with N columns of names.",
    ),
    click.option(
        "--empty",
        type=click.Choice(["nan", "skip"]),
        help="Read empty cells as NaN, or skip empty rows and outer columns.",
    ),
)
arithmetic = _combine(
    click.option(
        "--precision",
        "--mix",
        type=MIX,
        help="A format, or a mix such as 80D:20S, for the operands and the result.",
    ),
    click.option(
        "--compute",
        type=_make_text_type("format", lambda text: ProductOptions(compute=text).checked()),
        help="The format of tile products: output, operands, tf32 or a format.",
    ),
    click.option("--tol", type=TOLERANCE, help="Choose all formats to meet this relative error."),
    click.option("--atol", type=TOLERANCE, help="Allow this absolute error, if that is more."),
    click.option(
        "--conversion",
        type=click.Choice(["receiver", "sender"]),
        default="receiver",
        help="Who narrows a tile that travels. By default the receiver.",
    ),
)
cluster = _combine(
    click.option("--scheduler", metavar="ADDRESS", help="Use this cluster, and start none."),
    click.option("--workers", type=POSITIVE, metavar="N", help="Worker processes to start."),
    click.option("--memory-limit", type=MEMORY, help="For each worker, such as 4GiB."),
    device,
    click.option("--mpi", is_flag=True, help="Make the cluster from the ranks of an MPI job."),
    click.option("--interface", metavar="NAME", help="The network interface, such as ib0."),
    click.option(
        "--protocol",
        type=click.Choice(["mpi", "tcp"]),
        help="What carries tiles with --mpi. By default MPI.",
    ),
)


def refuse_together(values: dict[str, Any], name: str, *others: str, reason: str) -> None:
    """Raise if the option `name` was given along with one of `others`."""
    for other in others:
        if values[name] and values[other]:
            raise click.UsageError(f"{_spell(name)} {reason}, so it cannot go with {_spell(other)}")


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_arithmetic(values: dict[str, Any]) -> None:
    for name in ("tol", "atol"):
        refuse_together(values, name, "precision", "compute", reason="chooses the formats")


def take_labels(values: dict[str, Any]) -> Labels:
    """Remove the options that `labels` adds from `values`, and return them."""
    index = values.pop("index")
    count = values.pop("index_columns")
    if count and index is False:
        raise click.UsageError("--index-columns skips columns, so it cannot go with --no-index")
    return Labels(values.pop("header"), count or index, values.pop("empty"))


def take_cluster(values: dict[str, Any]) -> ClusterFlags:
    """Remove the options that `cluster` adds from `values`, and return them."""
    for_new_cluster = "workers", "memory_limit", "mpi", "interface"
    refuse_together(values, "scheduler", *for_new_cluster, reason="names a cluster that is running")
    if values["protocol"] and not values["mpi"]:
        raise click.UsageError("--protocol needs --mpi")
    return ClusterFlags(**{name: values.pop(name) for name in ClusterFlags._fields})


def refuse_reuse(option: str, path: str | None, *others: str | None) -> None:
    """Refuse an extra output, such as a report, that would replace another file of the command."""
    in_use = [os.path.realpath(other) for other in others if other]
    if path and os.path.realpath(path) in in_use:
        raise click.UsageError(f"{option} names {path}, which this command also uses otherwise")
