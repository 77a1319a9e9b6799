"""`LazyMatrix`: a matrix as a Dask graph whose keys are blocks."""
