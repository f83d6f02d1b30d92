"""The work of `sublace fit` and `sublace predict`, which docs/tables.md describes."""
