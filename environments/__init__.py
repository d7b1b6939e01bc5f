"""Simulators, renderers, problem generators and problem files. NumPy and Pillow only."""
