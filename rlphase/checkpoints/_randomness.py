"""An agent's seed, and the generators that follow from it."""

import secrets

import numpy as np

from rlphase._checks import check_count
from rlphase._storage import _format


class Randomness:
    """Acting has its own generator, so that a call of `act` does not change the course of training.

    Args:
        family: keeps apart the generators of two agents that work together under one seed.
    """

    def __init__(self, seed: int | None, family: int) -> None:
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self.seed, self._family = secrets.randbits(31) if seed is None else int(seed), family
        self.building, self.training, self.acting = np.random.default_rng([self.seed, family]).spawn(3)

    def restart(self, seed: int) -> None:
        """Sets the same generators on the course of another seed."""
        other = Randomness(seed, self._family)
        self.load(other.snapshot())
        self.building.bit_generator.state = other.building.bit_generator.state

    def snapshot(self) -> _format.Randomness:
        return {
            "seed": self.seed,
            "training": dict(self.training.bit_generator.state),
            "acting": dict(self.acting.bit_generator.state),
        }

    def load(self, snapshot: _format.Randomness) -> None:
        self.seed = snapshot["seed"]
        self.training.bit_generator.state, self.acting.bit_generator.state = snapshot["training"], snapshot["acting"]
