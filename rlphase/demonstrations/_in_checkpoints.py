"""The demonstrations that a checkpoint keeps with the replay, and what stands in for them without it."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._episode import Episode


def episode_fields(demonstrations: Demonstrations) -> list[list[Any]]:
    return [[each.observations, each.actions, each.rewards, each.terminated, each.ended] for each in demonstrations]


class Kept(Demonstrations):
    @classmethod
    def from_fields(cls, fields: Sequence[Sequence[Any]]) -> Demonstrations:
        """The checked inverse of `episode_fields`."""
        episodes = [Episode(*each[:4], ended=any(each[4:])) for each in fields]
        return cls._checked("the checkpoint's demonstrations", ((each, each.has_final) for each in episodes))


class LeftOut(Demonstrations):
    """Lets an imitator be built, so that it can act. Any use of the episodes is refused."""

    def __init__(self) -> None:
        pass

    @staticmethod
    def refuse() -> NoReturn:
        raise ValueError(
            "This agent's checkpoint was saved without its replay, and so without its demonstrations. To train "
            "it, pass them: rlphase.load(path, demonstrations=...)."
        )

    def __iter__(self) -> Iterator[Episode]:
        self.refuse()

    def __len__(self) -> int:
        self.refuse()

    def __repr__(self) -> str:
        return "Demonstrations(left out)"
