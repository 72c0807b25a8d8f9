"""Episodes of an expert."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import tensorflow as tf

from rlphase import _archive
from rlphase.data import _foreign
from rlphase.data._episode import Episode, checked
from rlphase.envs._playing import play

_KIND, _VERSION = "demonstrations", 1
_ITEMS = "$items"
"""Holds the pairs of a dict whose keys JSON would change, or the file format would take for its own."""
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")


class Demonstrations:
    """Episodes of an expert. Make them with `load`, `record` or `from_arrays`.

    `len`, slices and iteration go by episode. An episode has `observations`, `actions`, `rewards` and
    `terminated`, and its own `len` is its number of steps.
    """

    _episodes: list[Episode]

    def __init__(self) -> None:
        raise TypeError("Make demonstrations with Demonstrations.load, .record or .from_arrays.")

    @classmethod
    def _of(cls, episodes: list[Episode]) -> "Demonstrations":
        demonstrations = cls.__new__(cls)
        vars(demonstrations).update(_episodes=episodes)
        return demonstrations

    @classmethod
    def _checked(cls, source: str, found: _foreign.Found) -> "Demonstrations":
        try:
            entries = list(found)
        except ValueError as error:
            raise ValueError(f"Cannot use {source}: {error}") from None
        if not entries:
            raise ValueError(f"Cannot use {source}: it is empty. At least one episode is needed.")
        episodes, names = [], [f"episode {index} of {source}" for index in range(len(entries))]
        for name, (episode, has_final) in zip(names, entries):
            try:
                episodes.append(dataclasses.replace(checked(episode, has_final=has_final), name=name))
            except ValueError as error:
                raise ValueError(f"Cannot use {name}: {error} Mend it, or leave it out.") from None
        return cls._of(episodes)

    @classmethod
    def from_arrays(
        cls,
        observations: Sequence[Any],
        actions: Sequence[Any] | None = None,
        *,
        rewards: Sequence[Any] | None = None,
        terminated: Sequence[bool] | None = None,
    ) -> "Demonstrations":
        """Takes lists with one entry for each episode.

        Args:
            observations: `[T + 1, ...]`, the final one included; a dict or tuple of those for such spaces.
            actions: `[T, ...]`, or a dict or tuple of those. Leave them out to learn from observations alone.
            rewards: `[T]`. They are only reported.
            terminated: whether the task ended each episode. By default, the env's step limit tells.
        """
        given = {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}
        lengths = {name: len(entries) for name, entries in given.items() if entries is not None}
        if len(set(lengths.values())) > 1 or isinstance(observations, dict):
            raise ValueError(
                f"Each argument must list one entry for each episode, but their lengths are {lengths}. "
                "For a single episode, write [observations], [actions]."
            )
        columns: list[Any] = [[None] * len(observations) if entries is None else entries for entries in given.values()]
        return cls._checked("the arrays", ((Episode(*fields), True) for fields in zip(*columns)))

    @classmethod
    def record(cls, agent_or_callable: Any, env: Any, episodes: int, seed: int | None = None) -> "Demonstrations":
        """Plays episodes with an agent, in EVAL, or with a function from observation to action."""
        played = list(play(agent_or_callable, env, episodes, seed, keep=True))
        found = (Episode(each.observations, each.actions, each.rewards, each.terminated) for each in played)
        return cls._checked("the recording", ((episode, True) for episode in found))

    @classmethod
    def load(cls, source: Any) -> "Demonstrations":
        """Reads rlphase's own file, an imitation or Stable-Baselines 2 `.npz`, a D4RL `.hdf5`, or Minari data.

        Files are recognised by their content. A Minari dataset is given as an object, a folder or a local id.
        """
        if hasattr(source, "iterate_episodes"):
            return cls._checked(f"the Minari dataset {source.id!r}", _foreign.read_minari(source))
        path, name = _archive.as_path(source), repr(str(source))
        if path.is_dir() or (not path.exists() and _MINARI_ID.fullmatch(str(source))):
            return cls._checked(name, _foreign.read_minari(path if path.is_dir() else source))
        with open(path, "rb") as file:
            start = file.read(len(_archive.MAGIC))

        def episodes() -> _foreign.Found:
            if start:
                yield from _foreign.read_file(path, start)

        if start != _archive.MAGIC:
            return cls._checked(name, episodes())
        return cls._checked(name, map(_from_stored, _archive.read(path, _KIND, _VERSION)))

    def save(self, path: _archive.PathLike) -> None:
        """Writes one versioned file, atomically, to exactly this path."""
        _archive.write(path, _KIND, _VERSION, [_to_stored(episode) for episode in self])

    @property
    def returns(self) -> np.ndarray:
        """The return of each episode; NaN where there are no rewards."""
        return np.array([np.nan if episode.rewards is None else episode.rewards.sum() for episode in self])

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Demonstrations": ...
    def __getitem__(self, index: int | slice) -> "Episode | Demonstrations":
        if isinstance(index, slice):
            return self._of(self._episodes[index])
        return self._episodes[index]

    def __repr__(self) -> str:
        return f"Demonstrations({len(self)} episodes, {sum(map(len, self))} steps)"


def _to_stored(episode: Episode) -> dict[str, Any]:
    return {
        "observations": _to_json(episode.observations),
        "actions": _to_json(episode.actions),
        "rewards": episode.rewards,
        "terminated": episode.terminated,
    }


def _from_stored(fields: dict[str, Any]) -> tuple[Episode, bool]:
    episode = Episode(**fields | {key: _from_json(fields[key]) for key in ("observations", "actions")})
    return episode, episode.has_final


def _to_json(nest: Any) -> Any:
    if isinstance(nest, tuple):
        return [_to_json(entry) for entry in nest]
    if not isinstance(nest, dict):
        return nest
    if all(isinstance(key, str) and not key.startswith("$") for key in nest):
        return {key: _to_json(entry) for key, entry in nest.items()}
    for key in nest:
        if not all(isinstance(part, str | int | float | np.number) for part in tf.nest.flatten(key)):
            raise TypeError(f"Cannot save the Dict key {key!r}. Use strings, numbers or tuples of them as keys.")
    return {_ITEMS: [[key, _to_json(entry)] for key, entry in nest.items()]}


def _from_json(nest: Any) -> Any:
    if isinstance(nest, list):
        return tuple(map(_from_json, nest))
    if not isinstance(nest, dict):
        return nest
    items = nest.get(_ITEMS, nest.items())
    return {_from_json(key): _from_json(entry) for key, entry in items}
