"""`ipuverify locate`: where a captured program leaves its reference."""
