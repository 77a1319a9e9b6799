"""Sums, differences, entrywise products and scalings of matrices."""
