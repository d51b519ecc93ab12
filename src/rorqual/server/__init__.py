"""The HTTP server: authentication, limits, metering, and a folder for each API."""
