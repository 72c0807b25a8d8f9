"""`Demonstrations`, the public collection of recorded episodes, and how files and checkpoints store it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
import tensorflow as tf

from rlphase._storage import _archive
from rlphase.acting._playing import play
from rlphase.demonstrations import _arrays, _other_libraries
from rlphase.demonstrations._columns import ColumnRoles, Columns
from rlphase.demonstrations._episode import Episode, RawEpisodes, check_episode
from rlphase.demonstrations._tables import read_table

_KIND = "demonstrations"
_VERSION = 2
_ITEMS = "$items"
"""The key under which a dict is stored as a list of pairs, if its own keys are not strings or start with "$"."""
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")
_Column: TypeAlias = str | list[str] | None
"""The name of one column, `[]` for none, or None for the usual name."""


class Demonstrations:
    """Recorded episodes to learn from. Make them with `load`, `record`, `from_arrays` or `from_table`.

    `len`, iteration and indexing go by episode. A slice, a list of indices or a mask selects episodes, as in
    `demos[demos.returns > 0]`, and `+` joins them. An episode has `observations`, `actions`, `rewards` and
    `terminated`, and its own `len` is its number of steps. Printing them shows which columns of a table were used.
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
    def _from_raw(cls, source: str, raw_episodes: RawEpisodes) -> "Demonstrations":
        """Runs a reader and checks its episodes. Every error names the `source`."""
        try:
            entries = list(raw_episodes)
        except ValueError as error:
            raise ValueError(f"Cannot use {source}: {error}") from None
        if not entries:
            raise ValueError(f"Cannot use {source}: it is empty. At least one episode is needed.")
        episodes = []
        for index, (episode, has_final) in enumerate(entries):
            name = f"episode {index} of {source}"
            try:
                episodes.append(dataclasses.replace(check_episode(episode, has_final=has_final), name=name))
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
        arrays = observations, actions, rewards, terminated
        raw = _arrays.read_lists(*arrays) if episode_starts is None else _arrays.read_flat(*arrays, episode_starts)
        return cls._from_raw("the arrays", raw)

    @classmethod
    def from_table(
        cls,
        path: _archive.PathLike,
        *,
        observation: Columns | None = None,
        action: Columns | None = None,
        next_observation: Columns | None = None,
        episode: _Column = None,
        env: _Column = None,
        step: _Column = None,
        reward: _Column = None,
        terminated: _Column = None,
        truncated: _Column = None,
        done: _Column = None,
        delimiter: str | None = None,
        decimal: str | None = None,
    ) -> "Demonstrations":
        """Reads a CSV or Parquet file with a row for each step. It needs the `tables` extra.

        Each keyword names a column, which by default is the one called like it. `[]` says that there is none. An
        episode's last row may hold the final observation, with no action. Print the result to see which columns
        were taken for what.

        Args:
            path: the file. CSV is UTF-8, with a header above its rows.
            observation: a name, a list of names, or a dict of those for a Dict space. By default, the columns
                that start with "observation", "obs" or "state", such as obs_0 and obs_1.
            action: the same, by default those that start with "action" or "act".
            next_observation: like `observation`, by default the same names with "next", such as next_obs_0.
            episode: the episode's id. Without it, the flags below and the steps cut the rows into episodes.
            env: the id of the env, in a log of several that ran side by side.
            step: orders the rows of an episode. Without it, they are taken in the order of the file.
            reward: the reward for the row's action.
            terminated: true where the task ends the episode.
            truncated: true where time runs out.
            done: true in either case.
            delimiter: what stands between the cells of a CSV file. By default, the header tells whether it is a
                comma, a semicolon, a tab or "|".
            decimal: its decimal mark, "." or ",". By default, the numbers tell, unless the delimiter is a comma.
        """
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter.encode()) != 1):
            raise ValueError(f"delimiter must be one character, such as ';'; got {delimiter!r}.")
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
        columns = {
            "observation": observation,
            "action": action,
            "next_observation": next_observation,
            "episode": episode,
            "env": env,
            "step": step,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "done": done,
        }
        given = {role: names for role, names in columns.items() if names is not None}
        raw = read_table(_archive.as_path(path), given, delimiter=delimiter, decimal=decimal)
        return cls._from_raw(repr(str(path)), raw)

    @classmethod
    def record(cls, agent_or_callable: Any, env: Any, episodes: int, seed: int | None = None) -> "Demonstrations":
        """Plays episodes with an agent, in EVAL, or with a function from observation to action."""
        played = list(play(agent_or_callable, env, episodes, seed, keep=True, finite_rewards=False))
        recorded = (Episode(each.observations, each.actions, each.rewards, each.terminated) for each in played)
        return cls._from_raw("the recording", ((episode, True) for episode in recorded))

    @classmethod
    def load(cls, source: Any) -> "Demonstrations":
        """Reads the data of rlphase, imitation, Stable-Baselines 2, D4RL or Minari, or a CSV or Parquet table.

        Files are recognised by their content, and CSV by its name. A table needs the usual names of
        `from_table`. A Minari dataset is given as an object, a folder or a local id.
        """
        if hasattr(source, "iterate_episodes"):
            return cls._from_raw(f"the Minari dataset {source.id!r}", _other_libraries.read_minari(source))
        path = _archive.as_path(source)
        name = repr(str(source))
        if not path.exists() and _MINARI_ID.fullmatch(str(source)):
            return cls._from_raw(name, _other_libraries.read_minari_id(str(source)))
        start = b""
        if not path.is_dir():
            with open(path, "rb") as file:
                start = file.read(len(_archive.MAGIC))

        def episodes() -> RawEpisodes:  # A generator, so that its errors arise where they get the name.
            if path.is_dir():
                yield from _other_libraries.read_folder(path)
            elif start:
                yield from _other_libraries.read_file(path, start)

        if start != _archive.MAGIC:
            return cls._from_raw(name, episodes())
        return cls._from_raw(name, map(_from_stored, _archive.read(path, _KIND, _VERSION)))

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
        if not isinstance(other, Demonstrations):
            return NotImplemented
        for ours, theirs in itertools.product(_table_columns(self), _table_columns(other)):
            ours.check_same_order(theirs)
        return self._of([*self, *other])

    def __radd__(self, other: int) -> "Demonstrations":
        """Lets `sum` join a list of them, which it adds to 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        columns = "".join(f"; {each.summary}" for each in _table_columns(self))
        return f"Demonstrations({len(self)} episodes, {sum(map(len, self))} steps{columns})"


def _table_columns(demonstrations: Demonstrations) -> list[ColumnRoles]:
    """The different sets of columns from which the episodes were read."""
    return list({each.columns.summary: each.columns for each in demonstrations if each.columns}.values())


def _positions(index: Any, count: int) -> list[int]:
    """The indices of the episodes that a list of indices or a mask selects."""
    chosen = np.asarray(index)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(f"Episodes are chosen by a number, a slice, a list of numbers or a mask; got {index!r:.100}.")
    if chosen.dtype != bool:
        return chosen.tolist()
    if len(chosen) != count:
        raise IndexError(f"The mask has {len(chosen)} entries, but needs one for each of the {count} episodes.")
    return np.flatnonzero(chosen).tolist()


def check_demonstrations(demonstrations: object) -> None:
    """Refuses an argument of another type, such as a path."""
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
    """Turns the tuples and dicts around some arrays into lists and objects from which `_from_json` restores them."""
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
    """The episodes as plain lists, which is how a checkpoint stores them."""
    return [[each.observations, each.actions, each.rewards, each.terminated, each.ended] for each in demonstrations]


class Kept(Demonstrations):
    """The demonstrations that a checkpoint kept along with its replay."""

    @classmethod
    def from_fields(cls, fields: Sequence[Sequence[Any]]) -> Demonstrations:
        """Checks and restores what `episode_fields` gave. Older checkpoints lack the fifth field, `ended`."""
        episodes = [Episode(*each[:4], ended=any(each[4:])) for each in fields]
        return cls._from_raw("the checkpoint's demonstrations", ((each, each.has_final) for each in episodes))


class LeftOut(Demonstrations):
    """Stands in for the demonstrations of a checkpoint that was saved without them.

    With it, a GAIL or AIRL agent can be built and can act. Any use of the episodes is refused.
    """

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
