"""Averages of metrics."""

from collections.abc import Iterable
from typing import TypeAlias

from rlphase._types import Row

Total: TypeAlias = tuple[str, float, float]
"""A metric's name, how many values it had, and their sum."""


class Means:
    def __init__(self, totals: Iterable[Total] = ()) -> None:
        self._totals: dict[str, tuple[float, float]] = {}
        self.add(totals)

    def add(self, totals: Iterable[Total]) -> None:
        for name, count, total in totals:
            earlier_count, earlier_total = self._totals.get(name, (0, 0.0))
            self._totals[name] = earlier_count + count, earlier_total + total

    def totals(self) -> list[Total]:
        return [(name, count, total) for name, (count, total) in self._totals.items()]

    def drain(self) -> list[Total]:
        totals = self.totals()
        self._totals = {}
        return totals

    def result(self) -> Row:
        return {name: total / count for name, (count, total) in self._totals.items()}
