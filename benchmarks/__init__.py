"""kvpool's benchmarks. Run them with `python -m benchmarks`; docs/benchmarks.md has the method."""
