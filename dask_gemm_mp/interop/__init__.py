"""NumPy's, xarray's and SciPy's ways to multiply, reduced to products of real matrices."""
