"""Reads recorded episodes for agents to learn from."""
