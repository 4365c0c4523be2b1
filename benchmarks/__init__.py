"""Benchmarks of `probing` against optimized baselines, interleaved in one run. Results are in docs/performance.md."""
