"""Refusing a cluster that cannot import the package, as our tasks would kill its workers."""

from __future__ import annotations

import pkgutil

from distributed import Client


def check_cluster(client: Client) -> None:
    """Raise an `ImportError` unless the scheduler and all workers can import the package."""
    # The function that is sent is Python's own, as a peer might not be able to load one of ours.
    name = "dask_gemm_mp:__version__"
    try:
        client.run_on_scheduler(pkgutil.resolve_name, name)
    except ImportError as error:
        raise _explain_missing_package("the scheduler", error) from error
    answers = client.run(pkgutil.resolve_name, name, on_error="return")
    for address, answer in answers.items():
        # Other errors come from workers that have just gone.
        if isinstance(answer, ImportError):
            raise _explain_missing_package(f"the worker {address}", answer) from answer


def _explain_missing_package(who: str, error: ImportError) -> ImportError:
    return ImportError(
        f"{who} cannot import dask_gemm_mp ({error}). Install dask-gemm-mp for the scheduler and "
        "all workers, or start them with this program's Python"
    )
