"""Code that both the tests and the benchmarks use: installs, servers on loopback, and clients."""
