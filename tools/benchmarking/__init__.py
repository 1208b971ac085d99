"""What the benchmarks share. Each `run_*` module times one trainer, in a process of its own."""
