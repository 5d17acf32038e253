"""Support code that only tests use. Code that the benchmarks also use is in `harness`."""
