"""Readers that convert data files and Hugging Face datasets to tables."""
