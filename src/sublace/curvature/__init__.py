"""Sums over the training data, from which each structure builds its curvature.

The curvature is the data's share of the posterior precision. Most kinds are J^T J, where each row
of J is the gradient of one example's output along a vector called a cotangent. In a shape, the
`pass` axis counts the cotangents of an example, each of which takes one backward pass.
"""
