"""From conversations to token ids, and from a service's events back to text."""
