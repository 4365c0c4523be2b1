"""The stages of a run in order, with the Lightning callbacks."""
