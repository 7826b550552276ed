"""What decides the bytes of KV: the weights, vLLM's settings, adapters and media."""
