"""Turns stored observations into the inputs of a network."""
