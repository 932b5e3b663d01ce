"""Builders for the `torch` target. Inputs and outputs have a leading replica dimension."""
