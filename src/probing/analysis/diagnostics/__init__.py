"""Checks for conditions that make the results of a run unreliable."""
