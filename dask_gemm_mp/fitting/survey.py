"""The pass that measures every way to hold every tile, and what the client reads from it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import getitem
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from dask_gemm_mp.fitting import survey_tasks
from dask_gemm_mp.fitting.choice import Fit, smallest_table
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling, units_of
from dask_gemm_mp.fitting.survey_tasks import Findings, InUnits, Request
from dask_gemm_mp.matrix import blockwise, sketch
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.storage_error import ExactSketch
from dask_gemm_mp.runtime.task import URGENT, listed
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.placement import BlockId
from dask_gemm_mp.tile.table import log2_total

#: A matrix, what is asked of it, and its tiles that are known to mirror those across the diagonal.
Job = tuple[LazyMatrix, Request, Mask]

#: The names of the tasks that take the three parts of a survey's result.
_PARTS = "factors", "findings", "sketch"
#: A matrix counts as symmetric within the first of these shares of its norm, as after rounding to
#: float32. The second is about as little as its sketch can show.
_ROUNDED, _UNSEEN = 1e-6, 1e-13


@dataclass(frozen=True, eq=False)
class Survey:
    """What was found in one matrix."""

    matrix: LazyMatrix
    known: Mask
    findings: dict[BlockId, Findings]
    factors: LazyMatrix  #: The float64 factors, which the workers hold. Its table means nothing.
    diagonal: Floats  #: This and the next are empty unless the matrix was sketched.
    product: Floats
    taken_in: DiagonalScaling | None

    @cached_property
    def dense(self) -> Floats:
        dense = blockwise.per_tile(self.matrix, {k: x.dense for k, x in self.findings.items()})
        dense[np.nonzero(self.known)] = dense[np.nonzero(self.known)[::-1]]
        return dense

    @property
    def fingerprints(self) -> Floats:
        return blockwise.per_tile(
            self.matrix, {k: x.fingerprints for k, x in self.findings.items()}
        )

    @property
    def log_norm(self) -> float:
        return log2_total(self.dense[..., ZERO.code, 0])

    def fit(self, tol: float, units: DiagonalScaling | None = None) -> Fit:
        """How to hold each tile."""
        menus = {k: menu for x in self.findings.values() for k, menu in x.menus.items()}
        hashes = {k: digest for x in self.findings.values() for k, digest in x.hashes.items()}
        copies = self.known.copy()
        for (i, j), digest in hashes.items():
            copies[i, j] = i > j and hashes.get((j, i)) == digest
        shares = np.add.outer(*units.shares) if units else 0.0
        return smallest_table(self.matrix.chunks, self.dense, menus, copies, tol, shares)

    def float64_factors(self, fit: Fit) -> LazyMatrix:
        """The float64 factors of the tiles that `fit` holds as factors."""
        return replace(self.factors, table=fit.table)

    def units(self) -> DiagonalScaling | None:
        """Those of a symmetric matrix with a positive diagonal."""
        if self.exact_sketch(_ROUNDED) is None and not self.matrix.table.is_symmetric:
            return None
        return units_of(self.diagonal, self.matrix.chunks, self.dense[..., ZERO.code, 0])

    def exact_sketch(self, tol: float) -> ExactSketch | None:
        """The sketch, if the matrix is symmetric within `tol`, as Ωᵀ·C·Ω then is."""
        if not (self.diagonal.size and np.isfinite(self.log_norm)):
            return None
        units = np.sqrt(self.diagonal) if self.taken_in else np.ones(len(self.diagonal))
        scale = round(self.taken_in.log_norm if self.taken_in else self.log_norm)
        with np.errstate(all="ignore"):
            product = self.product / units[:, None]
            core = sketch.vectors(0, len(units)).T @ np.ldexp(product, -scale)
            symmetric = log2_norm(core - core.T) <= np.log2(np.clip(tol, _UNSEEN, _ROUNDED))
        return ExactSketch(units, units, product) if symmetric else None


def run_surveys(jobs: Sequence[Job], units: DiagonalScaling | None = None) -> list[Survey]:
    """All matrices share one graph, so that no worker waits for another between them."""
    layer = blockwise.new_layer(jobs[0][0])
    refs: tuple[dict[Any, TaskRef], ...] = {}, {}, {}
    sums: dict[Any, TaskRef] = {}
    for n, job in enumerate(jobs):
        matrix, request, _ = job
        call, by_owner = partial(_call, job, units), defaultdict[int, list[TaskRef]](list)
        tasks = blockwise.visit(
            matrix, layer, f"survey-{n}", call, remake=matrix.has_recipe, by_tile=True
        )
        for (block, ref), part in itertools.product(tasks.items(), range(2 + request.sketched)):
            key, owner = layer.key(_PARTS[part], n, *block), int(matrix.layout.owners[block])
            refs[part][n, block] = layer.add(key, owner, getitem, ref, part, round=URGENT)
            by_owner[owner] += [refs[part][n, block]] * (part == 2)
        for owner, own in by_owner.items() if request.sketched else ():
            key = layer.key("sketches", n, owner)
            sums[n, owner] = layer.add(key, owner, sketch.added, listed(own), round=URGENT)
    found, factors = blockwise.run_and_hold(layer, refs[1] | sums, refs[0])
    surveys = []
    for n, (matrix, request, known) in enumerate(jobs):
        findings = {block: found[n, block] for block in matrix.layout.blocks()}
        keys = {block: refs[0][n, block].key for block in findings}
        blueprint = Blueprint(matrix.table, matrix.dtype, matrix.layout, matrix.workers)
        float64_factors = blueprint.holding(f"factors-{n}-{layer.token}", layer, keys)
        float64_factors = float64_factors.persisted(
            {key: factors[n, block] for block, key in keys.items()}
        )
        taken = sketch.added(found[key] for key in sums if key[0] == n)
        whole = taken.whole(matrix.shape[0] * request.sketched)
        surveys.append(Survey(matrix, known, findings, float64_factors, *whole, units))
    return surveys


def _call(job: Job, units: DiagonalScaling | None, block: BlockId) -> Call:
    matrix, request, known = job
    region, own = matrix.region(block), None
    if units is not None:
        spans = region.rows, region.cols
        shares = (x[list(span.tiles)] for x, span in zip(units.shares, spans, strict=True))
        own = InUnits(np.add.outer(*shares), *(np.sqrt(units.diagonal[s.entries()]) for s in spans))
    return survey_tasks.survey, request, region.select(known), own
