"""Faster or reordered ways to run the modules of a model."""
