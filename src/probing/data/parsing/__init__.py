"""Conversion of table cells to labels, regression targets, spans, words and chat messages."""
