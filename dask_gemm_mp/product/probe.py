"""The graphs that multiply by the probe vectors Ω: before a product, and in its audit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
from dask.task_spec import TaskRef
from dask.typing import Key

from dask_gemm_mp.backend import probes
from dask_gemm_mp.matrix.blockwise import new_layer, per_tile, run, visit
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import held_operand, may_change, unchanged
from dask_gemm_mp.matrix.tile_fingerprints import fingerprint_tiles
from dask_gemm_mp.product.choice.error_model import Probed, scale_for
from dask_gemm_mp.product.operands import operands_of
from dask_gemm_mp.product.problem import A, B, C, Problem
from dask_gemm_mp.product.schedule.records import Schedule
from dask_gemm_mp.product.schedule.strategy import fits_in_core
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import BlockId

Operands = Sequence[LazyMatrix | None]


def probe(problem: Problem) -> tuple[Problem, Probed]:
    """Compute the tile norms, A(BΩ) and CΩ. This blocks.

    It also returns the problem with operands that are sure to keep the values that were probed.
    """
    operands = operands_of(problem)
    weights = problem.alpha, problem.alpha, problem.beta
    read = {
        x.name: x for x, weight in zip(operands, weights, strict=True) if x is not None and weight
    }

    def replaced(by_name: Mapping[str, LazyMatrix]) -> Operands:
        # A matrix and its transpose stay one matrix.
        found = (None if x is None else by_name.get(x.name, x) for x in operands)
        return [
            y if x is None or y is None or x.transposed == y.transposed else y.T
            for x, y in zip(operands, found, strict=True)
        ]

    if fits_in_core(problem):
        read = {name: held_operand(x) for name, x in read.items()}
    known = [None if x is None else x.table.norms for x in operands]
    probed, fingerprints = _probe(problem, replaced(read), known)
    for name, (x, found) in fingerprints.items():
        read[name] = unchanged(x, found, problem.tol or 0.0)
    if probed.scales != tuple(map(scale_for, probed.norms)):
        # The norms show that the probes have left float64's range, so they are taken again.
        probed, _ = _probe(problem, replaced(read), probed.norms)
    return problem.with_operands(*replaced(read)), probed


def probe_scrambled(problem: Problem, probed: Probed) -> Probed:
    """Add A(BΩ) with random signs on the entries of BΩ, in which nothing cancels."""
    again, _ = _probe(problem, operands_of(problem), probed.norms, scramble=True)
    return replace(probed, scrambled=again.product)


def _probe(
    problem: Problem, operands: Operands, known: Sequence[Floats | None], scramble: bool = False
) -> tuple[Probed, dict[str, tuple[LazyMatrix, Floats]]]:
    """One pass over the operands. It also gives the marks of each that may change."""
    weights = problem.alpha, problem.alpha, problem.beta
    # B comes first, as the tasks of A read BΩ.
    read = {side: x for side in (B, A, C) if (x := operands[side]) is not None and weights[side]}
    scales = scale_for(known[A]), scale_for(known[B]), scale_for(known[C])
    # A matrix that is used twice has its norms measured once.
    measured = {x.name: side for side, x in reversed(read.items()) if known[side] is None}
    results: dict[Any, Any] = {}
    if read:
        layer, remake = new_layer(next(iter(read.values()))), not fits_in_core(problem)
        wanted: dict[tuple[str, int, Any], TaskRef] = {}
        b_rows: dict[int, TaskRef] = {}  # For each tile row of B, the task that holds it of BΩ.
        by_group: dict[int, TaskRef] = {}  # The same tasks, each once.
        for side, x in read.items():
            if side == C and _repeats_b(read, scales) and C not in measured.values():
                wanted.update((("rows", C, i), ref) for i, ref in by_group.items())
                continue
            name = "abc"[side]
            with_norms: Callable[[Block], Floats] | None = None
            if side in measured.values():
                marked = partial(fingerprint_tiles, transposed=x.transposed)
                with_norms = marked if may_change(x) else probes.tile_norms
            right = b_rows if side == A else None
            is_gram = side == A and problem.is_gram
            multiply = probes.probe_with_squares if is_gram else probes.probe
            found = _probe_blocks(layer, name, x, multiply, with_norms, scales[side], right, remake)
            for i, tiles in enumerate(x.layout.rows.groups):
                row = ((i, j) for j in range(len(x.layout.cols.groups)))
                parts = listed(found[block] for block in row if block in found)
                key, signs = layer.key(f"probe_sum_{name}", i), scramble and side == B
                total = layer.add(key, None, _sum, parts, signs, round=URGENT)
                if side == B:
                    by_group[i] = total
                    b_rows.update(dict.fromkeys(tiles, total))
                else:
                    wanted["rows", side, i] = total
            for block in x.layout.blocks() if with_norms else ():
                if block in found:
                    key, ref = layer.key(f"norms_{name}", *block), found[block]
                    wanted["norms", side, block] = layer.add(
                        key, None, getitem, ref, 1, round=URGENT
                    )
                elif with_norms:
                    results["norms", side, block] = with_norms(Block(x.region(block), {}))
        results |= run(layer, wanted)

    def results_of(kind: str, side: int) -> dict[Any, Any]:
        return {key[2]: value for key, value in results.items() if key[:2] == (kind, side)}

    def rows(side: int) -> Floats:
        parts, length = list(results_of("rows", side).values()), problem.a.table.shape[0]
        return probes.join_rows(parts, length) if parts else np.zeros((length, probes.COUNT))

    found_by_side = {s: per_tile(read[s], results_of("norms", s)) for s in measured.values()}

    def norms(side: int) -> Floats | None:
        if known[side] is not None or side not in read:
            return known[side]
        twin = measured[read[side].name]
        values = np.atleast_3d(found_by_side[twin])[..., 0]
        return values if read[twin].transposed == read[side].transposed else values.T

    fingerprints = {read[s].name: (read[s], x) for s, x in found_by_side.items() if x.ndim == 3}
    product, squares = np.hsplit(rows(A), [probes.COUNT])
    diagonal = squares[:, 0] if squares.size else None
    all_norms = norms(A), norms(B), norms(C)
    return Probed(product, rows(C), scales, all_norms, diagonal=diagonal), fingerprints


def _repeats_b(read: Mapping[int, LazyMatrix], scales: Sequence[int]) -> bool:
    """Whether CΩ is BΩ, as in 2P − P² and in Newton's iterations."""
    return B in read and (read[B].token, scales[B]) == (read[C].token, scales[C])


def _probe_blocks(
    layer: Layer,
    name: str,
    matrix: LazyMatrix,
    multiply: probes.Multiply,
    with_norms: Callable[[Block], Floats] | None,
    scale: int,
    right: Mapping[int, TaskRef] | None,
    remake: bool,
) -> dict[BlockId, TaskRef]:
    """The task that probes each block. Zero blocks have none, but for one in a row of them.

    Held blocks whose norms are known are so little work that an owner's row of them shares a task.
    """
    layout = matrix.layout

    def vectors_for(*blocks: BlockId) -> Any:
        tiles = (t for block in blocks for t in layout.cols.groups[block[1]])
        return right and listed({right[t].key: right[t] for t in tiles}.values())

    def call(block: BlockId) -> tuple[Any, ...]:
        return probes.probe_with_norms, multiply, with_norms, scale, vectors_for(block)

    filled = layout.per_block(matrix.table.widest != ZERO.code) > 0
    filled[:, 0] |= ~filled.any(1)
    if with_norms or remake or not matrix.is_held:
        found = visit(matrix, layer, f"probe_{name}", call, remake=remake)
        return {block: ref for block, ref in found.items() if filled[block]}
    rows, found = defaultdict(list), {}
    for block in (block for block in layout.blocks() if filled[block]):
        rows[block[0], int(layout.owners[block])].append(block)
    for (_, owner), own in rows.items():
        key, blocks = layer.key(f"probe_{name}", *own[0]), (matrix.ref(b, layer) for b in own)
        task = _probe_row, listed(blocks), multiply, scale, vectors_for(*own)
        found[own[0]] = layer.add(key, owner, *task, round=URGENT, workers=matrix.workers)
    return found


def _probe_row(
    blocks: list[Block], multiply: probes.Multiply, scale: int, x: Any
) -> tuple[probes.Rows, None]:
    return probes.add_rows([multiply(block, scale, x) for block in blocks]), None


def _sum(parts: list[Any], scramble: bool) -> probes.Rows:
    span, values = probes.add_rows([rows for rows, _ in parts])
    return span, values * np.sign(probes.vectors(span, probes.SIGN_SEED)) if scramble else values


def audit(layer: Layer, schedule: Schedule, keys: Mapping[BlockId, Key]) -> dict[BlockId, TaskRef]:
    """Add the audit of a product's blocks `keys`, and say which of them must wait for it.

    Where checks vouch for every block, one is enough: the audit then only reports the error.
    """
    owners, tolerance = schedule.owners, schedule.choice.tolerance
    if tolerance is None:
        return {}
    parts = [
        layer.add(
            layer.key("gemm_probe", *block),
            owners[block],
            *(probes.probe, TaskRef(key), tolerance.scales[2], None),
            round=URGENT,
        )
        for block, key in keys.items()
    ]
    sizes = schedule.layout.per_block(tile_bytes(schedule.choice.result, schedule.layout.chunks))
    smallest = min(keys, key=lambda block: sizes[block])
    arguments = listed(parts), tolerance.exact, tolerance.log_alarm, tolerance.asked
    verdict = layer.add(layer.key("gemm_audit", 0), owners[smallest], probes.audit, *arguments)
    return dict.fromkeys(keys if tolerance.needs_audit else [smallest], verdict)
