"""What a run found: typed entries, their files, waivers, and the exit status."""
