"""The cases of scripts/device-check, for a real GPU or NPU. They need torch, and not vLLM."""
