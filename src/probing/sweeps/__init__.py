"""Grouping of runs, and contrasts between them."""
