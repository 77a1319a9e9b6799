"""The pass that measures every way to hold every tile, and what the client reads from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from dask_gemm_mp.fitting import survey_tasks, symmetry
from dask_gemm_mp.fitting.choice import Fit, choose_smallest_table
from dask_gemm_mp.fitting.diagonal_scaling import DiagonalScaling, find_diagonal_scaling
from dask_gemm_mp.fitting.survey_tasks import BlockScaling, Findings, Request
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.sketch import add_sketches
from dask_gemm_mp.matrix.storage_error import ExactSketch
from dask_gemm_mp.runtime.task import URGENT, make_task_list
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.placement import BlockId
from dask_gemm_mp.tile.table import log2_total

#: The parts of a survey task's result, in order. The tasks that pick them out have these names.
_PARTS = "factors", "findings", "sketch"


class Job(NamedTuple):
    """One matrix to survey."""

    matrix: LazyMatrix
    request: Request
    copies: Mask  #: The tiles that are known to be the transposes of their mirror images.


@dataclass(frozen=True, eq=False)
class Survey:
    """What was found in one matrix."""

    matrix: LazyMatrix
    copies: Mask  #: As in `Job`. These tiles were not measured.
    findings: dict[BlockId, Findings]
    factors: LazyMatrix  #: The float64 factors and the `kept` tiles. Its table means nothing.
    diagonal: Floats  #: It is empty unless the matrix was sketched, and so is `product`.
    product: Floats  #: The matrix times the sketch's vectors.
    scaling: DiagonalScaling | None  #: The scaling that the survey ran under.

    @cached_property
    def dense(self) -> Floats:
        """`Findings.dense` for the whole matrix."""
        by_block = {block: found.dense for block, found in self.findings.items()}
        dense = blockwise.per_tile(self.matrix, by_block)
        rows, cols = np.nonzero(self.copies)
        dense[rows, cols] = dense[cols, rows]
        return dense

    @property
    def fingerprints(self) -> Floats:
        by_block = {block: found.fingerprints for block, found in self.findings.items()}
        return blockwise.per_tile(self.matrix, by_block)

    @property
    def kept(self) -> Mask:
        """`Findings.kept` for the whole matrix."""
        by_block = {block: found.kept.astype(float) for block, found in self.findings.items()}
        return blockwise.per_tile(self.matrix, by_block) > 0

    @property
    def norms(self) -> Floats:
        """log2 of each tile's norm, which is the error of dropping it."""
        return self.dense[..., ZERO.code, 0]

    @property
    def log_norm(self) -> float:
        return log2_total(self.norms)

    def fit(self, tol: float, scaling: DiagonalScaling | None = None) -> Fit:
        """Choose how to hold each tile."""
        truncations = {}
        hashes = {}
        for found in self.findings.values():
            truncations.update(found.truncations)
            hashes.update(found.hashes)
        equal = symmetry.find_equal_mirrors(hashes, self.copies.shape)
        copies = self.copies | np.tril(equal, -1)
        shares = 0.0 if scaling is None else np.add.outer(*scaling.shares)
        chunks = self.matrix.chunks
        return choose_smallest_table(chunks, self.dense, truncations, copies, tol, shares)

    def float64_factors(self, fit: Fit) -> LazyMatrix:
        """Give the float64 factors of the tiles that `fit` holds as factors."""
        return replace(self.factors, table=fit.table)

    def find_scaling(self) -> DiagonalScaling | None:
        """Find the scaling to a unit diagonal, if the matrix is symmetric with a positive one."""
        if self.matrix.table.is_symmetric or self.exact_sketch(symmetry.ROUNDED_SKEW) is not None:
            return find_diagonal_scaling(self.diagonal, self.matrix.chunks, self.norms)
        return None

    def exact_sketch(self, tol: float) -> ExactSketch | None:
        """Give the sketch, if the matrix is finite, not zero, and symmetric within `tol`."""
        if not (self.diagonal.size and np.isfinite(self.log_norm)):
            return None
        if self.scaling is None:
            units = np.ones(len(self.diagonal))
            log_norm = self.log_norm
        else:
            units = np.sqrt(self.diagonal)
            log_norm = self.scaling.log_norm
        with np.errstate(all="ignore"):
            product = self.product / units[:, None]
        if not symmetry.is_nearly_symmetric(product, log_norm, tol):
            return None
        return ExactSketch(units, units, product)


def run_surveys(jobs: Sequence[Job], scaling: DiagonalScaling | None = None) -> list[Survey]:
    """Survey all matrices in one graph, so that no worker waits for another between them."""
    layer = blockwise.new_layer(jobs[0].matrix)

    def add_part(name: str, number: int, block: BlockId, owner: int, task: TaskRef) -> TaskRef:
        key = layer.key(name, number, *block)
        return layer.add(key, owner, getitem, task, _PARTS.index(name), round=URGENT)

    # Keys start with the job's number. Factors stay on the workers, and the rest is fetched.
    factor_refs: dict[Any, TaskRef] = {}
    finding_refs: dict[Any, TaskRef] = {}
    sketch_refs: dict[Any, TaskRef] = {}
    for number, job in enumerate(jobs):
        matrix = job.matrix
        call = partial(_make_call, job, scaling)
        tasks = blockwise.visit(
            matrix, layer, f"survey-{number}", call, remake=matrix.has_recipe, by_tile=True
        )
        sketches_by_owner = defaultdict(list)
        for block, task in tasks.items():
            owner = int(matrix.layout.owners[block])
            factor_refs[number, block] = add_part("factors", number, block, owner, task)
            finding_refs[number, block] = add_part("findings", number, block, owner, task)
            if job.request.sketched:
                sketches_by_owner[owner].append(add_part("sketch", number, block, owner, task))
        for owner, sketches in sketches_by_owner.items():
            key = layer.key("sketches", number, owner)
            total = layer.add(key, owner, add_sketches, make_task_list(sketches), round=URGENT)
            sketch_refs[number, owner] = total
    fetched, factors = blockwise.run_and_hold(layer, finding_refs | sketch_refs, factor_refs)

    surveys = []
    for number, (matrix, request, copies) in enumerate(jobs):
        findings = {block: fetched[number, block] for block in matrix.layout.blocks()}
        keys = {block: factor_refs[number, block].key for block in findings}
        blueprint = Blueprint(matrix.table, matrix.dtype, matrix.layout, matrix.workers)
        float64_factors = blueprint.holding(f"factors-{number}-{layer.token}", layer, keys)
        float64_factors = float64_factors.with_graph(
            {key: factors[number, block] for block, key in keys.items()}
        )
        sketch = add_sketches(fetched[key] for key in sketch_refs if key[0] == number)
        diagonal, product = sketch.assemble(matrix.shape[0] if request.sketched else 0)
        surveys.append(
            Survey(matrix, copies, findings, float64_factors, diagonal, product, scaling)
        )
    return surveys


def _make_call(job: Job, scaling: DiagonalScaling | None, block: BlockId) -> Call:
    region = job.matrix.region(block)
    block_scaling = None
    if scaling is not None:
        row_shares = scaling.shares[0][list(region.rows.tiles)]
        col_shares = scaling.shares[1][list(region.cols.tiles)]
        block_scaling = BlockScaling(
            shares=np.add.outer(row_shares, col_shares),
            row_units=np.sqrt(scaling.diagonal[region.rows.entries()]),
            col_units=np.sqrt(scaling.diagonal[region.cols.entries()]),
        )
    return survey_tasks.survey, job.request, region.select(job.copies), block_scaling
