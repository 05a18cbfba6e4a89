"""Statistics: numbers only, no plots."""
