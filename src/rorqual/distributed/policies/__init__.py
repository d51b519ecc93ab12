"""Who computes what, and how many workers there should be. No clock, socket or tensor."""
