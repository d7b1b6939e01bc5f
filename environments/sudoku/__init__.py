"""Sudoku, solved in pictures of pencil marks."""
