"""A discrete-event run of a fleet: the real scheduler, pools and balancers over a cost model."""
