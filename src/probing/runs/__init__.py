"""The record of a finished run, its serialization and its output directory."""
