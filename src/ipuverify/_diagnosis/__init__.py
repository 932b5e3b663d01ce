"""Where an error entered, what it looks like, and the file that repeats it."""
