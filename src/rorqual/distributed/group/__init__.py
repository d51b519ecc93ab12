"""A group of ranks on this machine, each a process, that serves as one."""
