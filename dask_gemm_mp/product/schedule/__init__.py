"""Step 4 of a product: who runs what in which round, and what travels. Start at `rounds`."""
