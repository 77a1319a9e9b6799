"""The colours of our tasks in Dask's task stream and progress bars."""

from __future__ import annotations

from collections import Counter

from dask_gemm_mp.backend.methods import METHODS, Method, in_format

#: These tasks have no single format. Their colours are far from those of the formats, and from
#: the red and black in which Dask draws transfers and failures.
_OTHER_TASKS = {
    "gemm_mixed": "#2E4A1E",
    "gemm_block": "#8C6D31",
    "gemm_factors": "#3F176B",
    "survey": "#7C46B8",  # It compresses tiles, so it has the colour of compression.
    "gemm_sum": "#555555",
    "gemm_mirror": "#8A8F5A",
    "gemm_probe": "#000075",
    "gemm_audit": "#F032E6",
    "gemm_result": "#AAF0D1",
    "cholesky_row": "#FF8C69",
    "cholesky_column": "#00757A",
}
#: Methods that share a format get shades of its colour. Each is this factor darker than the last.
_SHADE = 0.6


def task_colours() -> dict[str, str]:
    """A colour for each of our task prefixes. Tile products take the colour of their format."""
    colours = dict(_OTHER_TASKS)
    shades_used: Counter[str] = Counter()
    for method in sorted(METHODS, key=_order_for_shading):
        if method.task_prefix in colours:
            continue
        brightness = _SHADE ** shades_used[method.format.name]
        colours[method.task_prefix] = _darken(method.format.colour, brightness)
        shades_used[method.format.name] += 1
    return colours


def _order_for_shading(method: Method) -> tuple[bool, int]:
    """A format's plain method sorts first, so that it gets the format's own colour."""
    is_variant = method is not in_format(method.format)
    return is_variant, -method.code


def _darken(colour: str, brightness: float) -> str:
    channels = bytes.fromhex(colour.removeprefix("#"))
    darker = bytes(round(channel * brightness) for channel in channels)
    return f"#{darker.hex().upper()}"
