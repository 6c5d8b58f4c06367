"""One adapter for each engine, run by `benchmarks.worker` in a process of its own."""
