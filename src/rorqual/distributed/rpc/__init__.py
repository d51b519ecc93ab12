"""RPC between processes: one protocol of typed calls, over a local or an encrypted transport."""
