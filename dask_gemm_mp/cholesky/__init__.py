"""The Cholesky factorization, its solves, and the error of a likelihood. Start at `driver`."""
