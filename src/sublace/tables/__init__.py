"""What `sublace fit` and `sublace predict` do, described in docs/tables.md."""
