"""Turns a distribution over weights into one over outputs, and that into predictions."""
