"""Takes one case down both branches."""
