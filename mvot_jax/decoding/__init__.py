"""Recursive reasoning: writing a step, drawing it, and reading the drawing."""
