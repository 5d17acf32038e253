"""Benchmarks, reported as ratios between targets on one machine. docs/performance.md has the current results."""
