"""The public types of what `LLM.stream_parts` yields."""
