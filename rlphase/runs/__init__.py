"""Records how training goes."""
