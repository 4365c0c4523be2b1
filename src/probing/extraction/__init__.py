"""Extraction of activations from tokenized prompts."""
