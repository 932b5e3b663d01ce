"""Runs the cases of a test."""
