"""The erasure curve, which measures the increase in a model's loss when a concept is erased at one layer."""
