"""The front end: from a conversation to token ids, and from tokens to a parsed reply."""
