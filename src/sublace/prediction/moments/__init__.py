"""Predicts by carrying a mean and a variance through each layer, with no draws.

This is the pass of a natural-parameter network (Wang, Shi and Yeung 2016). It takes uncertain
inputs as well as uncertain weights.
"""
