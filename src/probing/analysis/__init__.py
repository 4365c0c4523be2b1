"""Analysis of probe predictions: metrics, bootstrap intervals, baselines, depth estimates and diagnostics."""
