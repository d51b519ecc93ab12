"""The HTTP transport: the socket, the protocol and its limits, and stopping."""
