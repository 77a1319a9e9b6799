"""The Cholesky factorization, its solves, and the error of a likelihood. Start at `driver`.

The driver cuts K into `square_tiles`, makes a `memory_plan`, takes K's lower `half`, runs the
`graph` of the factorization, and checks the result by an `audit`. It returns a `factor`, which can
`solve`, `refine` a solution, and estimate the error of a `likelihood`. The code that runs on the
workers is in `products`, and in the modules whose names end in ``tasks``.
"""
