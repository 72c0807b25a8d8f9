"""Gymnasium envs: checking them, and stepping them as one batch."""
