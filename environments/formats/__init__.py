"""The dataset formats that can be read, other than interleaved data."""
