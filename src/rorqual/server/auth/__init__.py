"""Authentication: API keys, their tenants, and the checks on a request."""
