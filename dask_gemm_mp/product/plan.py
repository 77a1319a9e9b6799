"""The plan of a product, as users see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.machine import DIRECT_PROTOCOLS, Machine
from dask_gemm_mp.backend.methods import FACTORS, FORMAT_OF, NAN_CHECK, methods_in
from dask_gemm_mp.display import html, plots, text
from dask_gemm_mp.product.choice.rules import is_exact
from dask_gemm_mp.product.schedule import cost
from dask_gemm_mp.product.schedule.records import Schedule
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FORMATS
from dask_gemm_mp.tile.maps import Chunks, PrecisionMap, codes_of, describe, from_codes, tile_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Transfers that take fewer seconds than this are not worth a note.
_NOTICED_SECONDS = 0.1


class Totals(dict[str, float]):
    """A dict by format name, in which a format that does not occur reads as 0."""

    def __missing__(self, key: str) -> float:
        if key in (f.name for f in FORMATS):
            return 0
        raise KeyError(key)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What `gemm` would do. Make one with `plan`; it prints as a short table.

    Attributes
    ----------
    shape : tuple of int
        (m, k, n), for an m×k matrix times a k×n one.
    numblocks : tuple of int
        The numbers of tiles along those axes.
    grid : tuple of int
        The process grid (P, Q).
    device : str
        "cpu", or the model of GPU whose rates were assumed.
    precision : PrecisionMap
        The result's map. Where tasks may compress or drop tiles, it gives those of dense tiles.
    n_tasks : int
        The size of the graph, with the tasks that make the operands.
    flops : dict
        The flops in each compute format, and those "skipped". They sum to 2mkn.
    bytes_moved : int
        What travels between workers, for operands that are on their owners.
    peak_memory : int
        A bound on the managed memory of the fullest worker, were nothing spilled.
    loads : tuple of float
        Each worker's work, in flops weighted by their time relative to float64.
    notes : tuple of str
        Where the plan departs from what was asked, or from plain SUMMA.
    """

    shape: tuple[int, int, int]
    numblocks: tuple[int, int, int]
    grid: tuple[int, int]
    device: str
    precision: PrecisionMap
    n_tasks: int
    flops: Totals
    bytes_moved: int
    peak_memory: int
    loads: tuple[float, ...]
    notes: tuple[str, ...]
    _chunks: Chunks
    _loads: Floats  #: By worker and format code.
    _result: str  #: The result's formats and bytes.
    _factors: tuple[tuple[str, str], ...] = ()  #: The rows of its table that are about factors.

    @property
    def imbalance(self) -> float:
        """The work of the busiest worker over the mean; 1 is perfect."""
        return max(self.loads) * len(self.loads) / sum(self.loads) if any(self.loads) else 1.0

    def plot(self, axes: Sequence[Axes] | None = None) -> tuple[Axes, Axes]:
        """Draw the formats of the products and the load per worker; return the two axes.

        Without a pair of `axes` it makes a figure. It needs Matplotlib, which the extra ``plot``
        brings.

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> A = mp.standard_normal((512, 512), chunks=64, precision="20D:80S")
        >>> [ax.get_title() for ax in mp.plan(A, A).plot(Figure().subplots(1, 2))]
        ['Formats of the tile products', 'Load per worker']
        """
        if axes is None:
            axes = plots.new_axes((9, 3.2), columns=2)
        if np.shape(np.asarray(axes, object)) != (2,):
            raise ValueError(f"a plan is drawn on a pair of axes, not on {axes!r}")
        plots.flop_shares(axes[0], self.flops)
        plots.worker_loads(axes[1], self._loads)
        return axes[0], axes[1]

    def _rows(self) -> list[tuple[str, str]]:
        m, k, n = self.shape
        total = max(sum(self.flops.values()), 1)
        workers = text.format_count(len(self.loads), "worker")
        return [
            ("product", f"{m} x {k} by {k} x {n}, in {' x '.join(map(str, self.numblocks))} tiles"),
            ("grid", f"{self.grid[0]} x {self.grid[1]} on {workers} ({self.device})"),
            *(
                (name, f"{text.flops(amount)} ({amount / total:.1%})")
                for name, amount in self.flops.items()
                if amount
            ),
            *self._factors,
            ("result", self._result),
            ("tasks", f"{self.n_tasks:,}"),
            ("bytes moved", text.size(self.bytes_moved)),
            ("peak memory", f"{text.size(self.peak_memory)} on the fullest worker"),
            ("busiest worker", f"{self.imbalance:.2f} times the mean"),
            *(("note", note) for note in self.notes),
        ]

    def __repr__(self) -> str:
        return text.pairs(self._rows())

    def _repr_html_(self) -> str:
        facts = [row for row in self._rows() if row[0] not in self.flops]
        return html.plan(facts, self.flops, codes_of(self.precision), self._chunks)


def summarize(schedule: Schedule, input_tasks: int) -> Plan:
    """Count up a schedule. `input_tasks` is the number of tasks that make its operands."""
    problem = schedule.problem
    machine = problem.machine
    m, k, n = (int(sizes.sum()) for sizes in problem.sizes)
    by_worker = cost.flops(schedule)
    # Multiplying by this adds up the methods that run in the same format.
    in_format = np.equal.outer(FORMAT_OF, range(len(FORMATS)))
    done = by_worker.sum(0) @ in_format
    loads = (by_worker * machine.device.costs) @ in_format
    flops = Totals({f.name: int(done[f.code]) for f in reversed(FORMATS) if done[f.code]})
    flops["skipped"] = 2 * m * k * n - sum(flops.values())
    moved = cost.bytes_moved(schedule)
    transfers = _transfer_notes(machine, moved, float(loads.sum(1).max()))
    return Plan(
        shape=(m, k, n),
        numblocks=problem.shape,
        grid=schedule.layout.grid,
        device=machine.device.name,
        precision=from_codes(schedule.choice.result),
        n_tasks=cost.task_count(schedule) + input_tasks,
        flops=flops,
        bytes_moved=moved,
        peak_memory=cost.peak_memory(schedule),
        loads=tuple(loads.sum(1).tolist()),
        notes=_notes(schedule) + transfers,
        _chunks=schedule.layout.chunks,
        _loads=loads,
        _result=_result_row(schedule),
        _factors=_factor_rows(schedule),
    )


def _result_row(schedule: Schedule) -> str:
    choice = schedule.choice
    formats = describe(from_codes(choice.result))
    if is_exact(schedule.problem, choice):
        return formats
    size = text.size(int(tile_bytes(choice.result, schedule.layout.chunks).sum()))
    smaller = "factors or zero" if choice.compresses else "zero"
    return f"{formats}, at most {size}; tiles may be {smaller}"


def _factor_rows(schedule: Schedule) -> tuple[tuple[str, str], ...]:
    """The ranks of the operands, and how many of the tile products that run multiply factors."""
    operands = {"left factors": schedule.problem.a, "right factors": schedule.problem.b}
    rows = [
        (label, text.ranks(x.table.ranks))
        for label, x in operands.items()
        if x.table.factors is not None
    ]
    if not rows:
        return ()
    factored = running = 0
    for output in schedule.outputs:
        i, j = schedule.layout.tiles_of(output.block)
        for chain in output.chains:
            shape = (i.size, schedule.problem.shape[1], j.size)
            cube = np.broadcast_to(chain.methods, shape)[:, schedule.tiles_in(*chain.links)]
            factored += int(np.count_nonzero(cube == FACTORS.code))
            running += int(np.count_nonzero(cube > NAN_CHECK.code))
    share = text.percent(factored / max(running, 1))
    products = text.format_count(running, "tile product")
    rows.append(("from factors", f"{factored:,} of {products} ({share})"))
    return tuple(rows)


def _notes(schedule: Schedule) -> tuple[str, ...]:
    choice = schedule.choice
    strategy = schedule.strategy
    notes = list(choice.notes)
    notes += dict.fromkeys(m.note for m in methods_in(without_repeats(choice.methods)) if m.note)
    if choice.symmetric:
        notes.append("the result is symmetric: one triangle is computed, and the other mirrored")
    if strategy.stationary is not None:
        notes.append(f"the inner dimension is split, and {'AB'[strategy.stationary]} stays put")
    if refusal := why_too_large(schedule):
        notes.append(refusal)
    elif strategy.out_of_core:
        notes.append("out of core: blocks are finished in turn, and lazy operands made for each")
    return tuple(notes)


def _transfer_notes(machine: Machine, moved: int, load: float) -> tuple[str, ...]:
    """Warn in a note if GPUs will wait for `moved` bytes longer than the busiest one computes."""
    if machine.protocol is None:
        return ()
    moving = moved / machine.workers / machine.bandwidth
    working = load / machine.device.peak
    if moving < max(working, _NOTICED_SECONDS):
        return ()
    advice = "fewer GPUs may be faster"
    if machine.protocol not in DIRECT_PROTOCOLS:
        advice += ", and so may a cluster with mpi=True"
    return (
        f"transfers will dominate: about {moving:.3g} s over {machine.protocol} at an assumed "
        f"{machine.bandwidth / 1e9:g} GB/s, against {working:.3g} s of arithmetic; {advice}",
    )


def why_too_large(schedule: Schedule) -> str | None:
    """Say why no order of work can run this product, if none can."""
    machine = schedule.problem.machine
    needed = cost.working_set(schedule)
    if machine.memory is None or needed <= (machine.spare_memory or 0):
        return None
    sizes = " x ".join(str(s.max()) for s in schedule.problem.sizes)
    # The advice is a power of 2 that leaves each thread 200 bytes for each entry of a tile.
    side = 2 ** int(np.log2(max(machine.memory / machine.threads / 200, 1)) / 2)
    return (
        f"one tile product ({sizes}) needs {text.size(needed)} of memory at once, but a worker has "
        f"{text.size(machine.memory)}; use smaller tiles, such as chunks={min(side, 2048)}, or "
        "give the workers more memory"
    )
