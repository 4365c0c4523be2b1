"""Matplotlib figures, and the tables of their data."""
