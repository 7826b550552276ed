"""The inside of a hollow engine: vLLM's engine core, scheduler, cache and connector, without the model."""
