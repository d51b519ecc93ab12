"""What each key has used, and what that costs. docs/metering.md gives the rules."""
