"""The KV cache: the block pool, the prefix cache, and a file for each kind of state."""
