"""Keeps transitions until an update draws a batch of them."""
