"""Asking the workers how fast their integer units are."""

from __future__ import annotations

import asyncio
import numbers
import weakref
from collections.abc import Hashable
from contextlib import nullcontext

from distributed import Client

from dask_gemm_mp.backend import cpu, cuda
from dask_gemm_mp.runtime.workers import Workers, live_client
from dask_gemm_mp.settings import setting
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.formats import INT8

#: The rates of each client's workers, by name and device.
_known: weakref.WeakKeyDictionary[Client, dict[tuple[Hashable, str], float]]
_known = weakref.WeakKeyDictionary()


def int8_rate(workers: Workers) -> float:
    """Give the int8 rate of the slowest of `workers` over float64's, or 0 if one has none."""
    given = setting("int8-rate")
    if given != "auto":
        if not isinstance(given, numbers.Real) or not 0 <= float(given) < float("inf"):
            raise ValueError(
                f"the setting gemm-mp.int8-rate must be 'auto' or a number from 0, not {given!r}"
            )
        return float(given)
    assumed = dict(workers.machine.device.rates).get(INT8.name)
    if assumed is not None:
        return assumed  # This is a plan for a GPU that is not there.
    client = live_client()
    if client is not None and workers.names:
        return _ask_cluster(client, workers)
    if workers.device == "gpu" and not devices.gpu_available():
        return 0.0
    return _measure(workers.device, workers.ordinal)


def _ask_cluster(client: Client, workers: Workers) -> float:
    known = _known.setdefault(client, {})
    new = {name for name in workers.names if (name, workers.device) not in known}
    if new:
        infos = client.scheduler_info(n_workers=-1)["workers"]
        asked = [address for address, info in infos.items() if info["name"] in new]
        rates = client.run(_measure_aside, workers.device, workers=asked, on_error="ignore")
        for address, rate in rates.items():
            if address in infos:
                known[infos[address]["name"], workers.device] = rate
    return min(known.get((name, workers.device), 0.0) for name in workers.names)


async def _measure_aside(device: str) -> float:
    """Run `_measure` on a worker, without holding up its event loop."""
    return await asyncio.to_thread(_measure, device)


def _measure(device: str, ordinal: int | None = None) -> float:
    with devices.using_gpu(ordinal) if device == "gpu" else nullcontext():
        units = (cuda if device == "gpu" else cpu).int8
        full_range, small = units.kernel(), units.kernel(1)
    # On AVX2 the full range is a near tie with float32, which must not decide whether int8 exists.
    if full_range is None or small is None or small.format is not INT8:
        return 0.0
    return round(float(full_range.rate), 1)
