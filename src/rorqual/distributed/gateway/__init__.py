"""The `Service` of a fleet: it sends each request to workers, and again if they fail."""
