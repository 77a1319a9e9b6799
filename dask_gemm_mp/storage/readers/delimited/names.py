"""Choose the names of a table's rows and columns, by which products pair them."""

from collections.abc import Iterable

from dask_gemm_mp.storage.readers.contents import Names
from dask_gemm_mp.storage.readers.delimited.cells import counts_from, is_integer


def choose_names(candidates: Iterable[list[str]]) -> Names:
    """The names from one of several rows of a header, or columns of an index.

    The first whose names are all different is preferred, as that one can identify entries.
    """
    given = [names for names in candidates if any(names)]
    real = [names for names in given if not _are_default(names)]
    if not real:
        # Another table may have the same numbers in another order, so they are kept.
        counts = (range(n, n + len(x)) for x in given for n in (0, 1) if counts_from(n, x))
        return next(counts, None)
    names = next((names for names in real if len(set(names)) == len(names)), real[0])
    # Integers become equal to those of a DataFrame's index. "007" is a code, and stays text.
    if all(is_integer(name) and name == str(int(name)) for name in names):
        return [int(name) for name in names]
    return names


def _are_default(names: list[str]) -> bool:
    """Whether these are the positions that pandas or R write where there are no names."""
    return counts_from(0, names) or counts_from(1, names) or counts_from(1, names, prefix="V")
