"""The public functions that fit a posterior, choose weights or train a model."""
