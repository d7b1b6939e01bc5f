"""Files, output folders, users' code and other hosts."""
