"""`Agent`, the base that runs any algorithm."""
