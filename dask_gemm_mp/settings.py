"""Tuning knobs, which live in `dask.config` under ``gemm-mp``."""

from __future__ import annotations

from typing import Any

import dask.config

DEFAULTS = {
    "look-ahead": 2,
    "block-side": 2048,
    "find-symmetry": True,
    "gpu-model": "auto",
    "progress-after": 3,
}
dask.config.update_defaults({"gemm-mp": DEFAULTS})


def setting(name: str) -> Any:
    return dask.config.get(f"gemm-mp.{name}", DEFAULTS[name])


def count_setting(name: str) -> int:
    value = setting(name)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"the setting gemm-mp.{name} must be a positive integer, not {value!r}")
    return value
