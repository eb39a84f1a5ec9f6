"""Other projects' sides of the benchmarks. Each runs in an environment of its own."""
