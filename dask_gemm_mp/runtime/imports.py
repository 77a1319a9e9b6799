"""Refusing a cluster that cannot import the package, as our tasks would kill its workers."""

from __future__ import annotations

import pkgutil

from distributed import Client


def check_cluster(client: Client) -> None:
    """Raise an `ImportError` unless the scheduler and all workers can import the package."""
    # The function is Python's own, as they might not be able to load one of ours.
    call = pkgutil.resolve_name, "dask_gemm_mp:__version__"
    try:
        client.run_on_scheduler(*call)
    except ImportError as error:
        raise _missing("the scheduler", error) from error
    # Other errors come from workers that have just gone.
    for address, answer in client.run(*call, on_error="return").items():
        if isinstance(answer, ImportError):
            raise _missing(f"the worker {address}", answer) from answer


def _missing(who: str, error: ImportError) -> ImportError:
    return ImportError(
        f"{who} cannot import dask_gemm_mp ({error}). Install dask-gemm-mp for the scheduler and "
        "all workers, or start them with this program's Python"
    )
