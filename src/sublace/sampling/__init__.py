"""The exact posterior density over a subset, and the samplers that explore it."""
