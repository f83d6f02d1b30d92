"""Experiments on public data, through the public interface."""
