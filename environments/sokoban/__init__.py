"""Sokoban as a planning task: its rules, its art, a solver and a generator of levels."""
