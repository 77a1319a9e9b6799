"""`pairs`: the largest entries of a product that is too large to keep."""
