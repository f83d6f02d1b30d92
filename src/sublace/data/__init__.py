"""Batches of the user's data, and ways to cut, join, sample, compare and scale them."""
