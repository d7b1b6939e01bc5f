"""Datasets of interleaved text and images, read as they are published, in a stream."""
