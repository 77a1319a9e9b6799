"""Compressing the operands of a product under ``tol``, where that repays its cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.machine import CPU
from dask_gemm_mp.fitting import survey_tasks, symmetry
from dask_gemm_mp.fitting.driver import add_factors
from dask_gemm_mp.fitting.survey import Job, Survey, run_surveys
from dask_gemm_mp.fitting.survey_tasks import Request
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.convert import in_formats
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.product.choice.budget import COMPRESSION_SHARE
from dask_gemm_mp.product.choice.error_model import Probed
from dask_gemm_mp.product.choice.for_tol import choose_for_tol, compression_tol
from dask_gemm_mp.product.operands import as_stored, operands_of, substitute
from dask_gemm_mp.product.problem import A, B, C, Problem
from dask_gemm_mp.product.schedule.strategy import fits_in_core
from dask_gemm_mp.runtime.task import URGENT, make_task_list
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import ZERO
from dask_gemm_mp.tile.table import TileTable, log2_total

#: A result with a shorter side than this does not repay compression, even if no product is skipped.
_LEAST_SIDE_TO_COMPRESS = 3000
#: Below this m·k·n, just finding out whether the operands compress would cost over 2%.
_LEAST_VOLUME_TO_COMPRESS = 3500**3
#: At finer tolerances ranks are too high to gain, and float64's rounding hides them.
_FINEST_TOL = 1e-13
#: This many tiles are sampled to guess whether a matrix compresses.
_SAMPLES = 12


def with_compressed_operands(problem: Problem, probed: Probed) -> tuple[Problem, Probed]:
    """Hold the dense tiles of A and B as factors, if the product is large enough to repay that."""
    if not _may_repay(problem):
        return problem, probed
    tol = compression_tol(problem, probed)
    if tol < _FINEST_TOL:
        return problem, probed

    operands = list(operands_of(problem))
    norms = list(probed.norms)
    stored = as_stored(operands[:C])  # So A·Aᵀ compresses A once.
    compressible = {x.name for x in find_compressible(list(stored.values()), tol)}
    jobs = {}
    for operand, own_norms in zip(operands[:C], norms[:C], strict=True):
        if operand is not None and own_norms is not None and operand.name in compressible:
            stored_norms = own_norms.T if operand.transposed else own_norms
            jobs[operand.name] = stored[operand.name], stored_norms
    if not jobs or _dense_cost(problem, probed) <= _compression_cost(jobs.values(), tol):
        return problem, probed

    compressed = dict(zip(jobs, compress_operands(list(jobs.values()), tol), strict=True))
    spent = 0.0
    for side, new in enumerate(substitute(operands[:C], compressed)):
        old = operands[side]
        if old is not None and new is not None and new.name != old.name:
            operands[side] = new
            norms[side] = new.table.norms
            spent += COMPRESSION_SHARE / 2
    probed = replace(probed, norms=(norms[A], norms[B], norms[C]), spent=spent)
    return problem.with_operands(*operands), probed


def _may_repay(problem: Problem) -> bool:
    m, k, n = (int(sizes.sum()) for sizes in problem.sizes)
    is_large = min(m, n) >= _LEAST_SIDE_TO_COMPRESS and m * k * n >= _LEAST_VOLUME_TO_COMPRESS
    # Compression runs on the host, where it takes longer than a GPU's whole product.
    return is_large and problem.machine.device.kind == "cpu" and fits_in_core(problem)


def _dense_cost(problem: Problem, probed: Probed) -> float:
    """Estimate the time of the product as it is, in float64 multiplications.

    It may be far below the volume, as products are skipped, run in float32, or are mirrored.
    """
    choice = choose_for_tol(problem, probed)
    volumes = cubes.volumes(cubes.without_repeats(choice.methods), problem.facts, "")
    return float(CPU.costs @ volumes) / (2 if choice.symmetric else 1)


def _compression_cost(operands: Iterable[tuple[LazyMatrix, Floats]], tol: float) -> float:
    """Estimate the time to compress `operands` and to multiply their factors, in the same unit.

    Only tiles above an even share of the error count, and only half of them if they seem mirrored.
    """
    entries = 0.0
    for matrix, norms in operands:
        kept = norms > log2_total(norms) + math.log2(tol / math.sqrt(norms.size))
        kept_entries = np.outer(*matrix.chunks)[kept].sum()
        entries += kept_entries / 2 if symmetry.has_symmetric_norms(norms) else kept_entries
    # As measured, an entry takes about 1000 multiplications, and the graphs about 10¹⁰.
    return entries * _LEAST_SIDE_TO_COMPRESS / 3 + _LEAST_VOLUME_TO_COMPRESS / 4


def find_compressible(matrices: Sequence[LazyMatrix], tol: float) -> list[LazyMatrix]:
    """Find the matrices in which at least half of a few random tiles seem to have a low rank.

    Dask's overhead is most of the cost, so this takes one graph, with one task for each worker.
    """
    layer = blockwise.new_layer(matrices[0])
    samples_by_owner = defaultdict(list)
    for number, matrix in enumerate(matrices):
        layout = matrix.layout
        for i, j in _sample_tiles(matrix.table):
            [rows] = Span.of(matrix.chunks[0], [[i]])
            [cols] = Span.of(matrix.chunks[1], [[j]])
            region = Region(rows, cols)
            owner = int(layout.owners[layout.rows.group_of[i], layout.cols.group_of[j]])
            covering = make_task_list(matrix.covering(region, owner, layer))
            samples_by_owner[owner].append((number, region, covering))
    if not samples_by_owner:
        return []

    refs = {}
    for owner, samples in samples_by_owner.items():
        _, regions, blocks = zip(*samples, strict=True)
        key = layer.key("sample", owner)
        refs[owner] = layer.add(
            key,
            owner,
            survey_tasks.samples_are_low_rank,
            tol,
            regions,
            make_task_list(blocks),
            round=URGENT,
        )
    votes = defaultdict(list)
    for owner, answers in blockwise.run(layer, refs).items():
        for (number, _, _), is_low_rank in zip(samples_by_owner[owner], answers, strict=True):
            votes[number].append(is_low_rank)
    return [matrices[number] for number, own in sorted(votes.items()) if 2 * sum(own) >= len(own)]


def _sample_tiles(table: TileTable) -> list[list[int]]:
    """Draw a few large dense tiles, or none if fewer than half of all tiles are such."""
    is_large = np.minimum.outer(*table.chunks) >= 2 * LEAST_FACTORED_SIDE
    candidates = np.argwhere(is_large & (table.codes != ZERO.code) & (table.ranks < 0))
    if 2 * len(candidates) < table.codes.size:
        return []
    indices: list[list[int]] = np.random.default_rng(0).permutation(candidates)[:_SAMPLES].tolist()
    return indices


def compress_operands(
    operands: Sequence[tuple[LazyMatrix, Floats]], tol: float
) -> list[LazyMatrix]:
    """Hold the tiles that compress within `tol` as factors, given log2 of all tiles' norms."""
    jobs = []
    for matrix, norms in operands:
        request = Request(
            log_tol=math.log2(tol),
            entries=math.prod(matrix.shape),
            dtype=np.dtype(np.float64),
            log_norm=log2_total(norms),
            narrow=False,
        )
        jobs.append(Job(matrix, request, _find_copies(matrix, norms)))
    return [_hold_as_factors(survey, tol) for survey in run_surveys(jobs)]


def _hold_as_factors(survey: Survey, tol: float) -> LazyMatrix:
    matrix = survey.matrix
    fit = survey.fit(tol)
    if fit.table.factors is None:
        return matrix
    old = matrix.table
    factored = fit.table.ranks >= 0
    if not old.exact or (~factored & (old.ranks >= 0)).any():
        # Factors that were not found again become dense.
        dense_codes = np.where(factored, np.uint8(ZERO.code), fit.table.codes)
        matrix = in_formats(matrix, TileTable(old.chunks, dense_codes))
    copied = fit.mirrored & factored
    return materialize(
        add_factors(matrix, survey.float64_factors(fit), fit.table, copied), "no_recipe"
    )


def _find_copies(matrix: LazyMatrix, norms: Floats) -> Mask:
    """Mark one of each two tiles that are, bit for bit, each other's transposes."""
    codes = matrix.table.codes
    if matrix.chunks[0] != matrix.chunks[1]:
        return np.zeros(codes.shape, bool)
    i, j = np.indices(codes.shape)
    # The triangles take turns, as some workers own more of each than others.
    one_of_each: Mask = np.where(np.minimum(i, j) // 2 % 2, i < j, i > j)
    if matrix.table.is_symmetric:
        return one_of_each
    hashes = {}
    if symmetry.has_symmetric_norms(norms):
        for part in blockwise.map_blocks(matrix, "digest", symmetry.hash_tiles).values():
            hashes.update(part)
    same_format: Mask = codes == codes.T
    return one_of_each & same_format & symmetry.find_equal_mirrors(hashes, codes.shape)
