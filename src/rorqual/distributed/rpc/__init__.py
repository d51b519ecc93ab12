"""Calls between processes: typed messages over ZeroMQ, encrypted and authenticated by CURVE."""
