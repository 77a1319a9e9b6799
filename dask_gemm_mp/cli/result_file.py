"""The files that a command writes itself, as for ``--json``, ``--plot`` and ``--report``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dask_gemm_mp.storage.atomic import check_replaceable, replace_atomically, status


class ResultFile:
    """A local file that a command may write many times.

    A file that this command did not write is replaced only with `overwrite`.
    """

    def __init__(self, path: str, overwrite: bool) -> None:
        self.path = path
        self._may_replace = overwrite

    def check(self) -> str:
        """Raise unless the file may be written, and return its path with links followed."""
        real_path = check_replaceable(self.path)
        if status(real_path) and not self._may_replace:
            raise FileExistsError(f"{self.path} exists; pass --overwrite to replace it")
        return real_path

    @contextmanager
    def write(self) -> Iterator[str]:
        """Yield the path of an empty draft, which becomes the file if the block succeeds."""
        with replace_atomically(self.check(), exclusive=not self._may_replace) as draft:
            yield draft
        self._may_replace = True
