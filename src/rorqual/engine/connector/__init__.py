"""The KV connector: it moves state to and from the store and other engines, as opaque bytes.

A transfer only fills the cache or reads from it. So one that fails, or is given up at any point,
leaves nothing to repair, and the engine's thread never waits for one.
"""
