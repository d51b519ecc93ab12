"""The sandbox in which callers' grammars are compiled and matched.

llguidance is foreign code that runs on callers' input, and may crash or run away. So each grammar
has a process of its own, under limits of time, memory and stack. `pool` and `client` are the
server's side of it, which never calls llguidance.
"""
