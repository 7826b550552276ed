"""What `kvpool bench` measures, and the caches that it and the other benchmarks measure it on."""
