"""Episodes of an expert."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, overload

import numpy as np
import tensorflow as tf

from rlphase._storage import _archive
from rlphase.acting._playing import play
from rlphase.demonstrations import _arrays, _other_libraries
from rlphase.demonstrations._episode import Episode, Found, checked
from rlphase.demonstrations._tables import Columns, read_table

_KIND, _VERSION = "demonstrations", 2
_ITEMS = "$items"
"""Holds the pairs of a dict whose keys JSON would change, or the file format would take for its own."""
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")


class Demonstrations:
    """Episodes of an expert. Make them with `load`, `record`, `from_arrays` or `from_table`.

    `len`, iteration and indexing go by episode. A slice, a list of indices or a mask selects episodes, as in
    `shown[shown.returns > 0]`, and `+` joins them. An episode has `observations`, `actions`, `rewards` and
    `terminated`, and its own `len` is its number of steps.
    """

    _episodes: list[Episode]

    def __init__(self) -> None:
        raise TypeError("Make demonstrations with Demonstrations.load, .record, .from_arrays or .from_table.")

    @classmethod
    def _of(cls, episodes: list[Episode]) -> "Demonstrations":
        demonstrations = cls.__new__(cls)
        vars(demonstrations).update(_episodes=episodes)
        return demonstrations

    @classmethod
    def _checked(cls, source: str, found: Found) -> "Demonstrations":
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
        observations: Any,
        actions: Any = None,
        *,
        rewards: Any = None,
        terminated: Any = None,
        episode_starts: Any = None,
    ) -> "Demonstrations":
        """Takes lists with one entry for each episode or, with `episode_starts`, flat arrays of all steps.

        Args:
            observations: for an episode of T steps, `[T, ...]`, or `[T + 1, ...]` with the final one; a dict or
                tuple of those for such spaces.
            actions: `[T, ...]`, or a dict or tuple of those. Leave them out to learn from observations alone.
            rewards: `[T]`. Only offline learning and a replay need them.
            terminated: whether the task ended each episode, as one flag or as a flag for each step. A time-out
                and the end of a clip are no terminations.
            episode_starts: a flag for each step, true at the first of an episode; or the indices of those steps.
        """
        given = observations, actions, rewards, terminated
        found = _arrays.read_lists(*given) if episode_starts is None else _arrays.read_flat(*given, episode_starts)
        return cls._checked("the arrays", found)

    @classmethod
    def from_table(
        cls,
        path: _archive.PathLike,
        *,
        observation: Columns | None = None,
        action: Columns | None = None,
        episode: str | None = None,
        step: str | None = None,
        reward: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        done: str | None = None,
        delimiter: str | None = None,
        decimal: str = ".",
    ) -> "Demonstrations":
        """Reads a CSV or Parquet file with a row for each step. It needs the `tables` extra.

        Each keyword names a column, which by default is the one called like it. An episode's last row may hold
        the final observation, with no action.

        Args:
            path: the file. CSV is UTF-8, with the names in its first line.
            observation: a name, a list of names, or a dict of those for a Dict space. By default, the columns
                that start with "observation", "obs" or "state", such as obs_0 and obs_1.
            action: the same, by default those that start with "action" or "act". `[]` stands for none.
            episode: the episode's id. Without it, the flags below cut the rows into episodes.
            step: orders the rows of an episode. Without it, they are taken in the order of the file.
            reward: the reward for the row's action.
            terminated: true where the task ends the episode.
            truncated: true where time runs out.
            done: true in either case.
            delimiter: what stands between the cells of a CSV file: by default a comma, or in a .tsv a tab.
            decimal: its decimal mark, "." or ",".
        """
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter.encode()) != 1):
            raise ValueError(f"delimiter must be one character, such as ';'; got {delimiter!r}.")
        if decimal not in (".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
        names = {"observation": observation, "action": action, "episode": episode, "step": step, "reward": reward}
        ends = {"terminated": terminated, "truncated": truncated, "done": done}
        found = read_table(_archive.as_path(path), names | ends, delimiter=delimiter, decimal=decimal)
        return cls._checked(repr(str(path)), found)

    @classmethod
    def record(cls, agent_or_callable: Any, env: Any, episodes: int, seed: int | None = None) -> "Demonstrations":
        """Plays episodes with an agent, in EVAL, or with a function from observation to action."""
        played = list(play(agent_or_callable, env, episodes, seed, keep=True, finite_rewards=False))
        found = (Episode(each.observations, each.actions, each.rewards, each.terminated) for each in played)
        return cls._checked("the recording", ((episode, True) for episode in found))

    @classmethod
    def load(cls, source: Any) -> "Demonstrations":
        """Reads the data of rlphase, imitation, Stable-Baselines 2, D4RL or Minari, or a CSV or Parquet table.

        Files are recognised by their content, and CSV by its name. A table needs the usual names of
        `from_table`. A Minari dataset is given as an object, a folder or a local id.
        """
        if hasattr(source, "iterate_episodes"):
            return cls._checked(f"the Minari dataset {source.id!r}", _other_libraries.read_minari(source))
        path, name = _archive.as_path(source), repr(str(source))
        if not path.exists() and _MINARI_ID.fullmatch(str(source)):
            return cls._checked(name, _other_libraries.read_minari(source))
        start = b""
        if not path.is_dir():
            with open(path, "rb") as file:
                start = file.read(len(_archive.MAGIC))

        def episodes() -> Found:
            if path.is_dir():
                yield from _other_libraries.read_folder(path)
            elif start:
                yield from _other_libraries.read_file(path, start)

        if start != _archive.MAGIC:
            return cls._checked(name, episodes())
        return cls._checked(name, map(_from_stored, _archive.read(path, _KIND, _VERSION)))

    def save(self, path: _archive.PathLike) -> None:
        """Writes one versioned file, atomically, to exactly this path."""
        stored = [_to_stored(episode) for episode in self]
        # Earlier releases open version 1, so it is written unless an episode needs the key that version 2 added.
        _archive.write(path, _KIND, _VERSION if any("ended" in each for each in stored) else 1, stored)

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
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Demonstrations": ...
    def __getitem__(self, index: Any) -> "Episode | Demonstrations":
        if isinstance(index, slice):
            return self._of(self._episodes[index])
        if np.ndim(index) == 0:
            return self._episodes[index]
        return self._of([self._episodes[position] for position in _positions(index, len(self))])

    def __add__(self, other: "Demonstrations") -> "Demonstrations":
        return self._of([*self, *other]) if isinstance(other, Demonstrations) else NotImplemented

    def __radd__(self, other: int) -> "Demonstrations":
        """Lets `sum` join a list of them, which it adds to 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Demonstrations({len(self)} episodes, {sum(map(len, self))} steps)"


def _positions(index: Any, count: int) -> list[int]:
    chosen = np.asarray(index)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(f"Episodes are chosen by a number, a slice, a list of numbers or a mask; got {index!r:.100}.")
    if chosen.dtype != bool:
        return chosen.tolist()
    if len(chosen) != count:
        raise IndexError(f"The mask has {len(chosen)} entries, but needs one for each of the {count} episodes.")
    return np.flatnonzero(chosen).tolist()


def check_demonstrations(demonstrations: object) -> None:
    if not isinstance(demonstrations, Demonstrations):
        raise TypeError(f"Expected Demonstrations, got {demonstrations!r:.200}. For a file, use Demonstrations.load.")


def _to_stored(episode: Episode) -> dict[str, Any]:
    return {
        "observations": _to_json(episode.observations),
        "actions": _to_json(episode.actions),
        "rewards": episode.rewards,
        "terminated": episode.terminated,
    } | ({"ended": True} if episode.ended and episode.terminated is None else {})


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
