"""One estimator for each kind of probe, and their registry."""
