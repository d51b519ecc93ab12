"""What traffic costs, and how a fleet would serve it. Nothing here runs a model."""
