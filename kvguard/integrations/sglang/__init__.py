"""Guards SGLang: see docs/sglang.md. Nothing here is public."""
