"""Comparisons that a test of the user's own makes, and their place in a record."""
