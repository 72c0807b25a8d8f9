"""Algorithms that learn to act as demonstrations do."""
