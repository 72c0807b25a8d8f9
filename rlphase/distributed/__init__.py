"""Training with many workers on Ray. Importing this does not import Ray."""

from rlphase.distributed._driver import train

__all__ = ["train"]
