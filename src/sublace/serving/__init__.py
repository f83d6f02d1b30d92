"""Turns a posterior into a plain module that predicts in one forward pass."""
