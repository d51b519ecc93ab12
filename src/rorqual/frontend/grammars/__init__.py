"""The llguidance grammars that hold a reply to a format, or to its tools."""
