"""Tiles that are held as low-rank factors: finding them, multiplying them and adding them."""
