"""CSV, TSV and whitespace-separated text, as spreadsheets, pandas, R and NumPy save it.

A table does not state its delimiter, header, index or decimal mark. Each is settled by the caller's
options, or else by what the file shows. Where the file could be read in two ways, it is refused
with the option that settles it. `table.open_table` gives the steps, and each has a module.
"""

from dask_gemm_mp.storage.readers.delimited.table import open_table

__all__ = ["open_table"]
