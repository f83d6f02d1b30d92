"""Borrows, probes and runs the user's model, and reads its data and its outputs."""
