"""Baselines, drift and pages: what is made from records."""
