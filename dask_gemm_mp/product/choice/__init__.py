"""How ``tol`` chooses methods and formats. Nothing here imports Dask."""
