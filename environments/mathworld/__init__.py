"""MathWorld transfer problems: one person's holdings change with every sentence."""
