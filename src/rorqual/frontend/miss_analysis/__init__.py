"""Explains why a request found less in the cache than its tenant's recent requests left there."""
