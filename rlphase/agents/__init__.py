"""The algorithms that learn from rewards, one to a file. They use public names alone, as a user's own would."""
