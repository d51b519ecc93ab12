"""How a purge reaches every process that uses a tier. They meet only through the tier itself."""
