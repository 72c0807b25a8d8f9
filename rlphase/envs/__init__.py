"""Gymnasium envs: checking them, stepping them as batches, and playing whole episodes."""
