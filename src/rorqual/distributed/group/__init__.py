"""A group of ranks that share a model's experts: a `Service`, or one worker of a fleet."""
