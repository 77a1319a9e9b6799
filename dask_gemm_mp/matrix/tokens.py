"""A hash of a frozen value, from all of its fields, so that no list of them is kept by hand."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats


def token_of(value: object) -> str:
    """Make a token for nested dataclasses, tuples, mappings and arrays.

    Only fields that are declared with ``compare=False`` are left out. Dask's own `tokenize` takes
    seconds on the many small tuples of a schedule.
    """
    digest = hashlib.blake2b(digest_size=16)
    _feed(digest.update, value)
    return digest.hexdigest()


def _is_plain(items: Any) -> bool:
    """Whether it holds only integers and tuples of them, so that its text says all."""
    kinds = set(map(type, items))
    if kinds <= {int}:
        return True
    return kinds <= {int, tuple} and all(type(x) is int or _is_plain(x) for x in items)


def _feed(write: Callable[[Any], None], value: Any) -> None:
    """Pass the bytes that stand for `value` to `write`."""
    if isinstance(value, np.ndarray):
        write(f"{value.dtype}{value.shape}".encode())
        write(without_repeats(value).tobytes())
    elif isinstance(value, Mapping):
        _feed(write, tuple(value.items()))
    elif isinstance(value, tuple | list) and not _is_plain(value):
        write(b"(%d" % len(value))
        for item in value:
            _feed(write, item)
    elif dataclasses.is_dataclass(value):
        _feed(write, [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare])
    else:
        write(f"{value!r},".encode())
