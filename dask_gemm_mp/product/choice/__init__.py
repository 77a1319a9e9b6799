"""Step 3 of a product: a method for each tile product, and a format for each tile of the result."""
