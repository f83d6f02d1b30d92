"""Chooses the prior and the noise, by the evidence or by how well the posterior predicts."""
