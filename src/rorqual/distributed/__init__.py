"""Serving from several processes: RPC, workers, the gateway, policies and launchers."""
