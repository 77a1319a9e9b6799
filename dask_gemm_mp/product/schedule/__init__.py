"""What a product will do, worked out from metadata alone. Nothing here imports Dask."""
