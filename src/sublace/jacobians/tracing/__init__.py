"""Reads a forward pass's autograd graph, and finds where each parameter meets each example."""
