"""The keys of checkpoint format 2. They are part of the format: attributes may be renamed, but these may not.

docs/formats.md describes them, and runs/_format_1.py maps the keys of format 1 onto them.
"""

from typing import Any, Protocol, TypedDict

import numpy as np


class Part(Protocol):
    """A holder of state that is not in variables. A snapshot is a nest of JSON values and arrays."""

    def snapshot(self) -> Any: ...
    def load(self, snapshot: Any) -> None: ...


class Memory(TypedDict):
    layout: dict[str, Any]
    """What the restoring buffer must agree on."""
    content: Any
    """A `Ring` or a `Waiting`."""


class Checkpoint(TypedDict):
    identity: dict[str, Any]
    defaults: list[int | None]
    """The version of the defaults that built the agent, and then its learner; None if any builds the same."""
    variables: dict[str, list[np.ndarray]]
    parts: dict[str, Any]
    memory: Memory | None
    run: dict[str, Any] | None


class Clock(TypedDict):
    steps: int
    updates: int


class Randomness(TypedDict):
    seed: int
    training: Any
    acting: Any


class Moments(TypedDict):
    count: int
    origin: np.ndarray
    sums: np.ndarray
    squares: np.ndarray


class Preprocessor(TypedDict):
    masked: bool
    moments: list[Moments]


class ReplayBuffer(TypedDict):
    updates_due: int


class Ring(TypedDict):
    columns: dict[str, np.ndarray]
    """The filled rows of `observation_0`, ..., `state_0`, ..., `mask`, and of each of `RING_COLUMNS`."""
    priorities: np.ndarray | None
    top_priority: float
    written: int
    added: int
    chains: list[tuple[int, list[int]]]


RING_COLUMNS = ("action", "reward", "acted", "terminated", "drawable", "next", "previous")


class RolloutBuffer(TypedDict):
    return_moments: Moments


class Waiting(TypedDict):
    transitions: dict[str, Any] | None
    """By the names of the fields of `Transitions`, which are public and so stay."""
    returns: list[tuple[int, float]]


class PlayedEpisode(TypedDict):
    seed: int | None
    generator: Any
    actions: np.ndarray
    generator_now: Any


class Position(TypedDict, total=False):
    """Where training stands in its env: `lost` alone, or all the rest."""

    lost: str
    episode: PlayedEpisode
    observation: list[np.ndarray]
    state: list[np.ndarray]
    chosen: list[np.ndarray] | None
    return_so_far: float


class ObservedEpisode(TypedDict):
    observation: list[np.ndarray]
    mask: np.ndarray | None
    state: list[np.ndarray]


class Observer(TypedDict):
    env_ids: list[int | str]
    episodes: list[ObservedEpisode | None]


class AbsorbingState(TypedDict):
    termination_rate: float | None
    logit: float
