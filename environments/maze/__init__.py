"""Maze: its rules, its planning task and its art."""
