"""`mvot study`: the MVoT paper's experiments, and those that it left open."""
