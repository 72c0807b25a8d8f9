"""Turns an agent into a file, and back."""
