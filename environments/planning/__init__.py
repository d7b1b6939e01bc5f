"""Planning: a picture goes in, and a list of moves comes out."""
