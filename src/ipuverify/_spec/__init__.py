"""What a user describes: layers, cases, placements and data."""
