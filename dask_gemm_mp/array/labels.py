"""The labels of tables, which decide which rows and columns belong together.

Along the axis that a product sums over, the order does not show in the result, so the second
operand is reordered to match the first. Any other axes that disagree are refused, as a result has
no visible labels that could tell which order it has.
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from dask.base import is_dask_collection

#: The labels along one axis, or None if it has none.
Axis = Sequence[Hashable] | None
#: The labels along each axis.
Labels = tuple[Axis, ...]
UNLABELLED: Labels = (None, None)

Labelled = TypeVar("Labelled")


class _Part(tuple[Hashable, ...]):
    """The labels that a slice keeps of those of a `whole` axis."""

    whole: Axis


def slice_labels(labels: Labels, index: Sequence[slice]) -> Labels:
    return tuple(map(_slice_axis, labels, index))


def _slice_axis(axis: Axis, index: slice) -> Axis:
    if axis is None:
        return None
    if is_count(axis) and is_count(axis[index]):
        return axis[index]
    part = _Part(axis[index])
    part.whole = _whole_of(axis)
    return part


def _whole_of(axis: Axis) -> Axis:
    return axis.whole if isinstance(axis, _Part) else axis


def labels_of(x: Any) -> Labels:
    """Return the labels of a `MixedArray`, or of pandas' or xarray's objects, for each axis."""
    kind = type(x)
    if hasattr(kind, "_labels"):
        return tuple(x._labels)
    # The attributes tell xarray's objects and pandas' apart, without an import of either.
    if hasattr(kind, "dims") and hasattr(kind, "indexes"):
        return tuple(_read_index(x.indexes.get(dim)) for dim in x.dims)
    if hasattr(kind, "loc") and hasattr(kind, "axes"):
        return tuple(map(_read_index, x.axes))
    return (None,) * max(getattr(x, "ndim", 2), 2)


def _read_index(index: Any) -> Axis:
    if index is None or is_dask_collection(index):
        return None
    if hasattr(index, "step"):
        return range(index.start, index.stop, index.step)
    # NaN is not equal to itself, so a missing label becomes None.
    return tuple(index.to_flat_index().to_numpy(object, na_value=None))


def with_labels(array: Labelled, rows: Axis, columns: Axis) -> Labelled:
    """Return a copy of the `MixedArray` `array` that has these labels."""
    result: Any = copy.copy(array)
    result._labels = tuple(tuple(x) if isinstance(x, list) else x for x in (rows, columns))
    return result  # type: ignore[no-any-return]


def match_labels(first: Axis, second: Axis, what: str) -> Axis:
    """Return the labels of two axes that are paired by position, or raise if they disagree.

    Axes that have no label in common, or that both only count, say nothing about each other.
    """
    if first is None or second is None:
        return second if first is None else first
    both_count = is_count(first) and is_count(second)
    if first == second or both_count or set(first).isdisjoint(second):
        return first
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            raise ValueError(
                f"the labels of {what} differ, or are in different orders: {ours!r} meets "
                f"{theirs!r}. Give both the same labels, as with reindex, or pair the entries by "
                "position with .to_numpy(), or with .to_dask() for a MixedArray"
            )
    return first


def is_count(axis: Axis) -> bool:
    """Whether these are the positions that pandas and R write where there are no names."""
    return isinstance(axis, range) and axis.step == 1


def match_axes(operands: Sequence[Any], what: str) -> Labels:
    """Return the labels of an elementwise result. Axes are paired as in broadcasting."""
    found: dict[int, Axis] = {}
    for x in operands:
        own = labels_of(x)[: getattr(x, "ndim", 0)]
        for axis, labels in enumerate(own, start=-len(own)):
            earlier = found.get(axis)
            # Slices of one matrix, as in A[1:] - A[:-1], are shifted on purpose.
            if earlier is None or _whole_of(earlier) is not _whole_of(labels):
                found[axis] = match_labels(earlier, labels, what)
    return found.get(-2), found.get(-1)


def match_assigned(labels: Labels, index: Any, value: Any) -> None:
    """Refuse a `value` whose labels disagree with those that slices and integers select."""
    if all(axis is None for axis in labels):
        return
    if index is Ellipsis:
        index = ()
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > 2 or not all(isinstance(part, slice | numbers.Integral) for part in parts):
        return
    parts = (*parts, slice(None), slice(None))
    sides = zip(labels, parts, strict=False)
    selected = [_slice_axis(axis, part) for axis, part in sides if isinstance(part, slice)]
    given = labels_of(value)[: getattr(value, "ndim", 0)]
    for ours, theirs in zip(reversed(selected), reversed(given), strict=False):
        if _whole_of(ours) is not _whole_of(theirs):
            match_labels(ours, theirs, "the matrix and the assigned values")


def align_for_product(a: Any, b: Any) -> Any:
    """Put the rows of `b` in the order of the columns of `a`, if the two have the same labels."""
    axis = max(getattr(b, "ndim", 2) - 2, 0)
    wanted = _last_axis(a)
    present = next(iter(labels_of(b)[axis:]), None)
    if wanted is None or present is None or wanted == present:
        return b
    position = {label: n for n, label in enumerate(present)}
    is_permutation = len(position) == len(present) == len(wanted) and set(wanted) == set(position)
    if not is_permutation:
        match_labels(wanted, present, "A's columns and B's rows")
        return b
    order = [position[label] for label in wanted]
    if order == list(range(len(order))):
        return b
    if hasattr(b, "iloc"):
        return b.iloc[order]
    if hasattr(b, "isel"):
        return b.isel({b.dims[axis]: order})
    return b._take_rows(order)


def _last_axis(x: Any) -> Axis:
    return next(reversed(labels_of(x)), None)
