"""Rollouts, with continuous batching, a KV cache and speculative decoding."""
