"""Training data: problems from a simulator or from files, and the batch of each step."""
