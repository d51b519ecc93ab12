"""Counts what each key has used, and prices it. docs/metering.md gives the rules."""
