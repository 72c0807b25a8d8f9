"""Drawing rows in proportion to their priorities."""

import numpy as np

_FAN = 32
"""The children of each node."""
_MOST_UNSUMMED = 4096
"""Changed rows wait to be summed until the next draw, or until there are so many."""


class Priorities:
    """A sum tree. Its wide nodes keep it shallow, since each level costs a few NumPy calls.

    Sums are recomputed from their children, never adjusted, so rounding errors cannot build up.
    """

    def __init__(self, capacity: int) -> None:
        self._levels = []  # From the leaves up, each `[nodes, _FAN]`.
        while True:
            capacity = -(-capacity // _FAN)
            self._levels.append(np.zeros((capacity, _FAN)))
            if capacity == 1:
                break
        self.values = self._levels[0].reshape(-1)
        self._changed: list[int] = []

    def set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        self.values[rows] = values
        self._changed += rows.tolist()
        if len(self._changed) > _MOST_UNSUMMED:
            self._sum_up()

    def set_all(self, values: np.ndarray) -> None:
        self.values[: len(values)] = values
        self.values[len(values) :] = 0.0
        for children, parents in zip(self._levels, self._levels[1:]):
            parents.reshape(-1)[: len(children)] = children.sum(axis=1)

    def _sum_up(self) -> None:
        nodes = np.array(self._changed, np.int64)
        self._changed = []
        for children, parents in zip(self._levels, self._levels[1:]):
            nodes //= _FAN
            parents.reshape(-1)[nodes] = children[nodes].sum(axis=1)

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        self._sum_up()
        nodes = np.zeros(count, np.int64)
        # Shares lie in (0, 1], so the first sum that reaches one always belongs to a child with mass.
        for level, shares in zip(reversed(self._levels), 1.0 - generator.random((len(self._levels), count, 1))):
            sums = level[nodes].cumsum(axis=1)
            nodes = nodes * _FAN + (sums >= shares * sums[:, -1:]).argmax(axis=1)
        return nodes
