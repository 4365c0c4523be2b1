"""The only package that depends on the internals of a `transformers` model."""
