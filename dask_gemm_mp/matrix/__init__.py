"""`LazyMatrix`: a matrix as a Dask graph whose keys are blocks, and the plain things done to one."""
