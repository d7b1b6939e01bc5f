"""The reader of pictures that we did not draw: line mazes, block mazes and printed Sudokus."""
