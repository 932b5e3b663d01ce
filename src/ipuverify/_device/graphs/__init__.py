"""popxl graph builders. They are plain SDK code, and need only Python 3.8 and numpy."""
