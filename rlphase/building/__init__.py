"""Makes an agent's networks from the user's factories."""
