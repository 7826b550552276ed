"""kvpool's benchmarks. Run them with `python -m benchmarks`; docs/reference/benchmarks.md has the method."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""For the benchmarks that compute, in float32: a CPU without instructions for 16 bits is far slower."""
