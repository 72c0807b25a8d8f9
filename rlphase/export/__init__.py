"""Writes a trained policy for runtimes that have no rlphase."""
