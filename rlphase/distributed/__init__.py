"""Training on Ray: many actors for one learner, or many workers that each learn. Importing this does not import Ray."""

from rlphase.distributed._actors import Actors
from rlphase.distributed._driver import train

__all__ = ["Actors", "train"]
