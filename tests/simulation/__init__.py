"""A deterministic simulation of engines that share a pool. See docs/developers/correctness.md."""
