"""Batch scheduling, the prefix tree, kernels and their equivalence checks."""
