"""Step 4 of a product: which task runs what, and what it reads. Start at `records`."""
