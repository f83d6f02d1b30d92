"""Scores of predictions on labelled data, and measures of how good a subset is."""
