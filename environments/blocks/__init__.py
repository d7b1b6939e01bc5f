"""Block mazes, whose walls are whole cells, as in Maze-Hard."""
