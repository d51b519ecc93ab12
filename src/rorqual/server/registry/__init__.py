"""The models that a server offers: their names, and which of them are in memory."""
