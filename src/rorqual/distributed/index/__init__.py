"""Which prefixes are where. It only guides the balancers: workers find KV by its keys."""
