"""The Python API, which `probing` re-exports."""
