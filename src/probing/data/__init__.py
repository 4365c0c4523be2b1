"""Labelled examples: loading, prompt rendering, grouping and splitting."""
