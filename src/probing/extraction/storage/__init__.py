"""The disk cache and the in-memory store of activations."""
