"""These modules hold what several APIs have in common."""
