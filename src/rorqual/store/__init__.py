"""KV that outlives the process. docs/store.md describes the format and the rules."""
