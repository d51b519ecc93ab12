"""API keys and the tenants that they stand for. docs/security.md gives the rules."""
