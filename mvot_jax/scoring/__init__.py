"""Free-running evaluation: answers and imagined frames against the true ones."""
