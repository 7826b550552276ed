"""A KV-cache pool for vLLM and vllm-ascend."""
