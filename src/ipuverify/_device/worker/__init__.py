"""Compiles and runs graphs. Needs only Python 3.8 and numpy, so it runs beside the SDK."""
