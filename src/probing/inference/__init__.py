"""Stored probes on new data: predictions, evaluation, token scores, steering and monitoring."""
