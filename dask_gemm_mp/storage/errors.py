"""Turn whatever goes wrong with a file into one line that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

READABLE = "Zarr, npy, npz, HDF5, NetCDF, MATLAB, safetensors, PLINK, Matrix Market or CSV"
UNKNOWN_FORMAT = (
    f"the file is of an unknown format; save the matrix as {READABLE} "
    "(only the last two may be compressed)"
)


class Refusal(Exception):
    """Why a file cannot be read, and what to do. `blame_file` adds the path to the message."""


@contextmanager
def blame_file(path: str) -> Iterator[None]:
    """Raise every complaint about the content of `path` as a one-line `ValueError`."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{path}: {_join_lines(refusal)}") from None
    except Exception as error:
        # Each library has exception types of its own for damaged input, and documents few.
        if not _is_about_content(error):
            raise
        raise ValueError(
            f"{path}: the file is damaged or incomplete ({_join_lines(error)}); "
            "copy or write it again"
        ) from error


def _is_about_content(error: Exception) -> bool:
    """Whether `error` means a bad file, and not trouble with the system or the installation."""
    if isinstance(error, FileNotFoundError | PermissionError | ConnectionError | TimeoutError):
        return False
    if isinstance(error, OSError):
        # h5py and the decompressors report bad content as an OSError without a number.
        return error.errno is None
    return not isinstance(error, ImportError | MemoryError | UserWarning)


def _join_lines(error: Exception) -> str:
    return " ".join(str(error).splitlines()) or type(error).__name__
