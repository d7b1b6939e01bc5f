"""Measuring speed, beside PyTorch's transformers and PEFT."""
