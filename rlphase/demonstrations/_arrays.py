"""Splits a user's arrays into episodes."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase.demonstrations._episode import Episode, RawEpisodes, as_arrays, check_episode

_FLAT_ADVICE = "For a single episode, write [observations], [actions]. For flat arrays, pass episode_starts=."


def read_lists(observations: Any, actions: Any, rewards: Any, terminated: Any) -> RawEpisodes:
    """Reads arguments that each list one entry for each episode, or are None."""
    given = {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}
    for name, entries in given.items():
        if entries is not None and (isinstance(entries, Mapping) or not hasattr(entries, "__len__")):
            raise ValueError(
                f"`{name}` must list one entry for each episode, but is a {type(entries).__name__}. {_FLAT_ADVICE}"
            )
    if isinstance(actions, np.ndarray) and actions.ndim == 1 and actions.dtype != object:
        raise ValueError(f"`actions` must list one entry for each episode, but has one for each step. {_FLAT_ADVICE}")
    lengths = {name: len(entries) for name, entries in given.items() if entries is not None}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"each argument must list one entry for each episode, but their lengths are {lengths}. {_FLAT_ADVICE}"
        )
    columns = [[None] * len(observations) if entries is None else entries for entries in given.values()]
    episodes = [Episode(*fields) for fields in zip(*columns)]
    # A log keeps all final observations or none, so an episode that alone lacks one has lost a row.
    some_with_final = any(_lengths_agree(each, has_final=True) for each in episodes)
    has_final = some_with_final or not any(_lengths_agree(each, has_final=False) for each in episodes)
    for episode in episodes:
        yield episode, has_final


def _lengths_agree(episode: Episode, *, has_final: bool) -> bool:
    """Whether an episode has an observation for each action, and with `has_final` one more."""
    try:
        check_episode(Episode(episode.observations, episode.actions, None, None), has_final=has_final, finite=False)
    except ValueError:
        return False
    return True


def read_flat(observations: Any, actions: Any, rewards: Any, terminated: Any, episode_starts: Any) -> RawEpisodes:
    """Reads arguments that each have a row for every step of all episodes, or are None."""
    observations = as_arrays("observations", observations, finite=False)
    actions = None if actions is None else as_arrays("actions", actions, finite=False)
    steps = _count_rows("observations", observations) if actions is None else _count_rows("actions", actions)
    bounds = [*_starts(episode_starts, steps), steps]
    episodes = len(bounds) - 1
    observation_count = _count_rows("observations", observations)
    if observation_count not in (steps, steps + episodes):
        raise ValueError(
            f"there are {observation_count} observations for {steps} actions in {episodes} episodes. Give {steps}, or "
            f"{steps + episodes} with each episode's final one."
        )
    if rewards is not None and len(rewards) != steps:
        raise ValueError(f"there are {len(rewards)} rewards for {steps} rows. Give one for each row.")
    if terminated is not None and len(np.atleast_1d(terminated)) not in (steps, episodes):
        raise ValueError(f"`terminated` must have a flag for each of the {steps} rows, or of the {episodes} episodes.")
    has_final = observation_count > steps
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        # Each earlier episode's final observation moves this one's down by a row.
        observed = slice(start + index, end + index + 1) if has_final else slice(start, end)
        ending: Any = None
        if terminated is not None:
            flags = np.atleast_1d(terminated)
            ending = flags[start:end] if len(flags) == steps else flags[index]
        # Without actions, an episode's last row is its final observation.
        episode_rewards = None if rewards is None else np.asarray(rewards[start : end - (actions is None)])
        episode = Episode(rows_of(observations, observed), rows_of(actions, slice(start, end)), episode_rewards, ending)
        yield episode, has_final or actions is None


def rows_of(nest: Any, rows: slice | np.ndarray) -> Any:
    """Selects rows of an array, or of each array in a dict or tuple. None stays None."""
    return None if nest is None else tf.nest.map_structure(lambda leaf: leaf[rows], nest)


def rows_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows differ by more than rounding to the coarser of their dtypes, or to float32, explains."""
    floats = [np.finfo(dtype) for dtype in (first.dtype, second.dtype) if dtype.kind == "f"]
    if floats:
        coarsest = max([np.finfo(np.float32), *floats], key=lambda each: float(each.eps))
        same = np.isclose(first, second, rtol=float(coarsest.eps), atol=float(coarsest.smallest_subnormal))
    else:
        same = first == second
    return ~same.all(axis=tuple(range(1, same.ndim)))


def _count_rows(name: str, nest: Any) -> int:
    counts = {len(leaf) for leaf in tf.nest.flatten(nest)}
    if len(counts) != 1:
        raise ValueError(f"the parts of the {name} must have one number of rows, but have {sorted(counts)}.")
    return counts.pop()


def _starts(episode_starts: Any, steps: int) -> list[int]:
    """The first row of each episode, given either a flag for each row or the indices of those rows."""
    given = np.ravel(episode_starts)
    is_numeric = given.dtype.kind in "biuf"
    # Read as flags, [0, 1] would have no episode start in the first row, so it stands for indices.
    if is_numeric and len(given) == steps and np.isin(given, (0, 1)).all() and given.tolist() != [0, 1]:
        if steps > 1 and not given[0]:
            raise ValueError(
                "the first flag of `episode_starts` is false, though an episode starts there. If the flags mark "
                "the last steps, pass np.append(True, flags[:-1])."
            )
        return [0, *(np.flatnonzero(given[1:]) + 1).tolist()]
    are_rows = given.dtype.kind in "iuf" and len(given) > 0 and np.isin(given, np.arange(steps)).all()
    if not are_rows or given[0] != 0 or (given[1:] <= given[:-1]).any():
        raise ValueError(
            f"`episode_starts` must be a flag for each of the {steps} rows, or the episodes' first rows, rising "
            f"from 0; got {len(given)} values that begin with {given[:5].tolist()}."
        )
    return given.astype(np.int64).tolist()
