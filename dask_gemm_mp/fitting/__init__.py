"""Storing a matrix in the formats that the user names, or in as few bytes as ``tol`` allows."""
