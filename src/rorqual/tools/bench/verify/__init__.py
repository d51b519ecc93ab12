"""`rorqual bench --verify`: what the owner of a device runs to check the torch back end on it."""
