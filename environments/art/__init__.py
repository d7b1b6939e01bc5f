"""Cell pictures for each task. Trained models depend on these pixels: add art, never alter it."""
