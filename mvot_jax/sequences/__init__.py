"""From episodes to tokens: methods, context policies, the layout of rows, and batches."""
