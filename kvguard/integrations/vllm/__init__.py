"""Guards vLLM: see docs/vllm.md."""
