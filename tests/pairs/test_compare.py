"""Comparing panels gives just the pairs that a look at every value gives."""

import itertools
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from dask_gemm_mp.backend import meter
from dask_gemm_mp.pairs import compare
from dask_gemm_mp.pairs.compare import Criterion, Entries, Found, TooManyPairs, merge, multiply
from dask_gemm_mp.pairs.redo import redo
from dask_gemm_mp.pairs.rows import METRICS, prepare
from support.panels import INTEGER_KINDS, KINDS, WAYS, comparing, full_product


def all_values(x, y, metric):
    """Redo every pair. test_rows.py holds these values to the full product."""
    rows, cols = (v.ravel().astype(np.int32) for v in np.indices((len(x), len(y))))
    return redo(prepare(x, 0, metric), prepare(y, 0, metric), rows, cols).reshape(len(x), len(y))


def select(values, criterion, symmetric):
    found = []
    for i, scores in enumerate(criterion.score(values)):
        cols = np.argsort(-scores, kind="stable")
        cols = cols[cols != i] if symmetric else cols
        cols = cols if criterion.above is None else cols[scores[cols] >= criterion.above]
        found += [(i, j, values[i, j]) for j in sorted(cols[: criterion.top])]
    return found


def listed(entries):
    return list(zip(*entries, strict=True))


def cut_panels(x, metric, size):
    return [prepare(x[start : start + size], start, metric) for start in range(0, len(x), size)]


def run_tasks(x, y, metric, criterion, size=50, tasks=1, seed=0):
    """Compare panels in a random order, in `tasks` that start from each other's thresholds."""
    rng = np.random.default_rng(seed)
    panels = cut_panels(x, metric, size)
    if y is None:
        pairs = itertools.combinations_with_replacement(panels, 2)
        work = [pair[:: rng.choice([1, -1])] for pair in pairs]
    else:
        work = list(itertools.product(panels, cut_panels(y, metric, size)))
    parts, thresholds = [], []
    for share in np.array_split(rng.permutation(len(work)), tasks):
        found = Found(criterion, y is None, thresholds=list(thresholds))
        for n in share:
            found.compare(*work[n])
        parts.append(found.entries())
        thresholds.append(found.thresholds())
    return merge(parts, criterion)


def check_random_case(make, dtype, metric, seed):
    rng = np.random.default_rng(seed)
    both = make(rng, (130, rng.integers(30, 80)))
    both = rng.permutation(both) if rng.random() < 0.3 else both
    both = both.astype(dtype or both.dtype)
    symmetric = bool(rng.integers(2))
    x, y = (both[:100], None) if symmetric else (both[:40], both[40:])
    values = all_values(x, x if symmetric else y, metric)
    absolute = bool(rng.integers(2))
    # The threshold is one of the values.
    scores = Criterion(absolute=absolute).score(values)
    above = float(np.quantile(scores, rng.choice([0.5, 0.9, 0.98]), method="lower"))
    top = int(rng.choice([1, 3, 10, 40]))
    for criterion in [(above, None), (None, top), (above, top)]:
        criterion = Criterion(*criterion, absolute)
        entries = run_tasks(x, y, metric, criterion, 70, rng.integers(1, 3), seed)
        assert listed(entries) == select(values, criterion, symmetric)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("metric", METRICS)
def test_floats_lose_no_pair(metric, way):
    with comparing(way):
        for n, make in enumerate(KINDS.values()):
            seed = [n, METRICS.index(metric), WAYS.index(way)]
            check_random_case(make, [np.float32, np.float64][sum(seed) % 2], metric, seed)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("metric", METRICS)
def test_integers_lose_no_pair(metric, way):
    with comparing(way):
        for n, make in enumerate(INTEGER_KINDS.values()):
            check_random_case(make, None, metric, [n, METRICS.index(metric), WAYS.index(way)])


def test_little_room_changes_nothing(monkeypatch):
    monkeypatch.setattr(compare, "_MOST_WAITING", 300)
    monkeypatch.setattr(compare, "_LEAST_TRIMMED", 100)
    with comparing("half range", free_redoing=False):
        for seed, make in enumerate(KINDS.values()):
            check_random_case(make, np.float32, "cosine", seed)


@pytest.mark.parametrize("way", ["half range", "no numba", "gpu"])
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float32, (-140, 100)), (np.float32, (-72, -72)), (np.float64, (1020, -1060))],
)
def test_huge_and_subnormal_rows_lose_no_pair(dtype, exponents, way):
    rng = np.random.default_rng(0)
    x, y = (np.ldexp(rng.uniform(-1, 1, (40, 30)), e).astype(dtype) for e in exponents)
    with comparing(way):
        entries = run_tasks(x, y, "dot", Criterion(top=3))
    assert listed(entries) == select(all_values(x, y, "dot"), Criterion(top=3), False)


@pytest.mark.parametrize("way", ["onednn", "numkong", "no kernel"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_sums_of_long_rows_do_not_wrap(dtype, way):
    x = np.full((3, 140_000), 127, dtype)
    x[2] *= -1
    with comparing(way):
        entries = run_tasks(x, None, "dot", Criterion(above=0))
    value = entries.values.dtype.type(127**2 * 140_000)
    assert value > 2**31
    assert listed(entries) == [(0, 1, value), (1, 0, value)]


def test_zeros_that_qualify_stay_and_ties_go_to_the_lower_column():
    entries = run_tasks(np.eye(5), None, "cosine", Criterion(top=2), size=2)
    assert entries.cols.tolist() == [1, 2, 0, 2, 0, 1, 0, 1, 0, 1]
    assert not entries.values.any()


def test_a_threshold_is_rounded_like_the_values_but_not_to_zero():
    x = np.array([[1], [0.7], [0]], np.float32)
    for above in (0.7, 1e-300):
        assert run_tasks(x, None, "dot", Criterion(above)).cols.tolist() == [1, 0]


def test_a_top_beyond_the_columns_keeps_them_all():
    x = np.random.default_rng(0).normal(size=(6, 4))
    assert len(run_tasks(x, None, "dot", Criterion(top=10**12)).rows) == 30


def test_too_many_pairs_are_refused_but_outranked_ones_do_not_count():
    panel = prepare(np.ones((40, 3)), 0, "dot")
    with pytest.raises(TooManyPairs, match="1,000"):
        Found(Criterion(above=0), True, limit=1000).compare(panel, panel)
    found = Found(Criterion(top=2), True, limit=80)
    found.compare(panel, panel)
    assert len(found.entries().rows) == 80


def test_settling_lets_go_of_the_panels():
    panel = prepare(np.random.default_rng(0).normal(size=(40, 8)), 0, "dot")
    found = Found(Criterion(top=2), True)
    found.compare(panel, panel)
    alive = weakref.ref(panel)
    del panel
    found.settle()
    assert alive() is None


def test_merge_keeps_the_best_of_each_row():
    first = Entries(np.array([3, 0, 3]), np.array([9, 5, 4]), np.array([-2.0, 1.0, 1.0]))
    second = Entries(np.array([3, 3]), np.array([2, 7]), np.array([1.0, 0.5]))
    merged = merge([first, second], Criterion(top=2, absolute=True))
    assert listed(merged) == [(0, 5, 1.0), (3, 2, 1.0), (3, 9, -2.0)]


@pytest.mark.parametrize("metric", METRICS)
def test_multiply_gives_all_values(metric):
    x = np.random.default_rng(0).integers(0, 200, (9, 20))
    values = multiply(prepare(x[:4], 0, metric), prepare(x, 0, metric))
    np.testing.assert_allclose(values, full_product(x[:4], x, metric)[0].astype(float), atol=1e-14)


@contextmanager
def counting(way="threads"):
    """Yield the meter's totals, with the number of pairs that were redone."""
    reading = meter.Reading()

    def count_redone(x, y, rows, cols):
        meter.count("pairs", "redone", len(rows))
        return redo(x, y, rows, cols)

    token = meter.current.set(reading)
    with comparing(way, 256, free_redoing=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "redo", count_redone)
        yield reading.totals
    meter.current.reset(token)


def flops(totals):
    return {label: count for (quantity, label), count in totals.items() if quantity == "flops"}


def test_normal_rows_are_screened_in_int8_on_one_triangle():
    x = np.random.default_rng(0).normal(size=(1024, 64)).astype(np.float32)
    with counting() as totals:
        entries = run_tasks(x, None, "cosine", Criterion(above=0.35), size=512)
    assert flops(totals) == {"int8": 10 * 2 * 256 * 256 * 64}
    assert len(entries.rows) / 2 <= totals["pairs", "redone"] < len(entries.rows)
    assert min(totals["kernel", "int8"], totals["screen", "pairs"], totals["redo", "pairs"]) > 0


@pytest.mark.parametrize("way", ["half range", "no numba"])
def test_top_redoes_few_pairs_and_fewer_from_thresholds(way):
    x = np.random.default_rng(0).normal(size=(2048, 64)).astype(np.float32)
    with counting(way) as totals:
        first, second = cut_panels(x, "cosine", 1024)
        found = Found(Criterion(top=5), True)
        found.compare(first, first)
        found.compare(first, second)
        found.compare(second, second)
        found.settle()
        assert totals["pairs", "redone"] < 2 * 5 * len(x)
        redone = []
        for thresholds in ([], [found.thresholds()]):
            totals.clear()
            other = Found(Criterion(top=5), True, thresholds=thresholds)
            other.compare(first, second)
            other.settle()
            redone.append(totals["pairs", "redone"])
    assert redone[1] < 0.75 * redone[0]


def test_int8_needs_no_second_pass():
    x = INTEGER_KINDS["genotypes"](np.random.default_rng(0), (300, 50))
    with counting() as totals:
        run_tasks(x, None, "correlation", Criterion(top=3), size=150)
    assert set(flops(totals)) == {"int8"}
    assert not totals["pairs", "redone"]


@pytest.mark.parametrize(("size", "expected"), [(100, "float32"), (3000, "float64")])
def test_a_loose_bound_is_not_tried(size, expected):
    x = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
    x[:, 0] = size
    with counting() as totals:
        run_tasks(x, None, "cosine", Criterion(top=2), size=512)
    assert set(flops(totals)) == {expected}
    assert totals["pairs", "redone"] < 10 * len(x)
