"""Image files, whatever the model: getting them, reading them, and their place in a prompt."""
