"""Rorqual: an LLM inference service built around its KV cache."""
