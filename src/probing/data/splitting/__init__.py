"""Duplicate detection, grouped splits, and the overlap of new rows with the training rows."""
