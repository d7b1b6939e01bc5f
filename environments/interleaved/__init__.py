"""Datasets of interleaved words and pictures, read as they are published, in a stream."""
