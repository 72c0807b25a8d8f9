"""One recorded episode: its arrays, the checks that need no env, and how it ended."""

import collections
import dataclasses
import enum
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase.demonstrations._columns import ColumnRoles


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """One recorded episode of T steps.

    Attributes:
        observations: `[T + 1, ...]`, or a dict or tuple of such arrays; `[T, ...]` if the source kept no
            final observation.
        actions: `[T, ...]`, or a dict or tuple of such arrays; or None.
        rewards: `[T]`, or None.
        terminated: True if the task ended it, False if time ran out, None if the source does not say.
        ended: True if the source says that the env ended it, by termination or by a time limit. Otherwise the
            recording may simply have stopped.
        name: what error messages call it, such as "episode 3 of 'log.csv'".
        columns: the columns that it was read from, if its source is a table.
    """

    observations: Any
    actions: Any
    rewards: Any
    terminated: bool | None
    ended: bool = dataclasses.field(default=False, repr=False, kw_only=True)
    name: str = dataclasses.field(default="an episode", repr=False, kw_only=True)
    columns: ColumnRoles | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __len__(self) -> int:
        if self.actions is None:
            return len(tf.nest.flatten(self.observations)[0]) - 1
        return len(tf.nest.flatten(self.actions)[0])

    @property
    def has_final(self) -> bool:
        """Whether the observation after the last step is there."""
        return len(tf.nest.flatten(self.observations)[0]) > len(self)


RawEpisodes: TypeAlias = Iterator[tuple[Episode, bool]]
"""What a reader yields: each episode, unchecked, and whether its format gives it a final observation."""


def _numbers(name: str, values: Any, finite: bool = True) -> np.ndarray:
    """Copies values into a numeric array with a row for each step. Errors call them `name`."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"its {name} differ in shape from step to step.") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(
            f"its {name} must be numbers with a row for each step, got {array.dtype} of shape {array.shape}."
        )
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"its {name} hold NaN or infinity at step {np.argwhere(~np.isfinite(array))[0, 0]}.")
    return array


def as_arrays(name: str, values: Any, *, finite: bool = True) -> Any:
    """Makes an array, or a dict or tuple of arrays. A list with a dict or tuple for each step is transposed."""
    if isinstance(values, list) and values and isinstance(values[0], Mapping):
        values = {key: [step[key] for step in values] for key in values[0]}
    elif isinstance(values, list) and values and isinstance(values[0], tuple):
        values = tuple(map(list, zip(*values)))
    if isinstance(values, Mapping):
        return {key: as_arrays(name, entry, finite=finite) for key, entry in values.items()}
    if isinstance(values, tuple):
        return tuple(as_arrays(name, entry, finite=finite) for entry in values)
    return _numbers(name, values, finite)


def _terminated(values: Any, steps: int) -> bool:
    """Whether an episode terminated, given one flag, or one for each of its steps or observations."""
    flags = np.ravel(values)
    if flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"`terminated` must be true or false, or 1 or 0; got {values!r:.60}.")
    if len(flags) not in (1, steps, steps + 1):
        raise ValueError(f"`terminated` has {len(flags)} flags for {steps} steps, but needs one, or one for each step.")
    if len(flags) > 1 and flags[: steps - 1].any():
        raise ValueError(f"it is `terminated` at step {flags.argmax()}, but goes on to step {steps - 1}.")
    return bool(flags.any())


def _has_row_per_step(values: Any, steps: int) -> bool:
    """Whether `values` is an array with `steps` rows, or a dict or tuple of such arrays."""
    if isinstance(values, Mapping | tuple):
        parts = values.values() if isinstance(values, Mapping) else values
        return all(_has_row_per_step(part, steps) for part in parts)
    return (isinstance(values, list) or np.ndim(values) > 0) and len(values) == steps


def _actions(values: Any, steps: int, finite: bool) -> Any:
    """Makes arrays of an episode's actions.

    No space is at hand, so a list of tuples may be the steps of a Tuple space or the rows of a vector. It becomes
    one array if it can, which `encode_episodes` splits again for a Tuple space.
    """
    if isinstance(values, Mapping) or (isinstance(values, tuple) and values and _has_row_per_step(values, steps)):
        return as_arrays("actions", values, finite=finite)
    try:
        return _numbers("actions", values, finite)
    except ValueError:
        has_nested_steps = isinstance(values, list) and values and isinstance(values[0], tuple | Mapping)
        if has_nested_steps or isinstance(values, tuple):
            return as_arrays("actions", values, finite=finite)
        raise


def _rewards(values: Any) -> np.ndarray | None:
    """The rewards as `[T]`, or None if all are NaN, which is how some envs and logs say that they have none."""
    rewards = _numbers("rewards", values, finite=False).astype(np.float64).ravel()
    return None if rewards.size and np.isnan(rewards).all() else _numbers("rewards", rewards)


def check_episode(episode: Episode, *, has_final: bool, finite: bool = True) -> Episode:
    """Copies a raw episode into arrays. Raises a ValueError if its lengths disagree or it holds other than numbers."""
    observations = as_arrays("observations", episode.observations, finite=finite)
    if not (leaves := tf.nest.flatten(observations)):
        raise ValueError("it has no observations.")
    episode = dataclasses.replace(
        episode,
        observations=observations,
        actions=None if episode.actions is None else _actions(episode.actions, len(leaves[0]) - has_final, finite),
        rewards=None if episode.rewards is None else _rewards(episode.rewards),
        ended=bool(episode.ended),
    )
    steps = len(episode)
    if steps < 1:
        raise ValueError("it has no steps.")
    if episode.actions is not None and any(len(leaf) != steps for leaf in tf.nest.flatten(episode.actions)):
        raise ValueError("the parts of its actions differ in their numbers of steps.")
    for leaf in leaves:
        if len(leaf) != steps + has_final:
            raise ValueError(
                f"it has {len(leaf)} observations for {steps} actions, but needs {steps + has_final}"
                + (", the final one included." if has_final else ".")
            )
    if episode.rewards is not None and len(episode.rewards) != steps:
        raise ValueError(f"it has {len(episode.rewards)} rewards for {steps} steps.")
    if episode.terminated is None:
        return episode
    return dataclasses.replace(episode, terminated=_terminated(episode.terminated, steps))


class _Evidence(enum.Enum):
    """What suggests how an episode ended where its source does not say. The values are the words of the warning."""

    EQUAL_LENGTH = "taken as cut off, for stopping after the same number of steps"
    ENDED_EARLY = "taken as terminated, because the env ended them early"
    NONE = "with no evidence either way"


def endings(episodes: Sequence[Episode], step_limit: int | None, otherwise: str) -> list[bool | None]:
    """For each episode, True if it terminated, False if it was cut off, or None if nothing tells which.

    Where the source does not say, the lengths of the episodes decide, and a warning says what was assumed. Being
    short proves nothing by itself, since the recording may have stopped early.

    Args:
        step_limit: the env's time limit, if it is known. An episode of that length timed out.
        otherwise: what the caller does with None, in words for the warning.
    """
    unknown = [each for each in episodes if each.terminated is None and len(each) != step_limit]
    longest = max(map(len, episodes))
    tied = [each for each in unknown if len(each) == longest]
    # Many episodes of the greatest length suggest a time limit, unless they all end in the same place, as the best
    # paths through a maze do.
    has_time_limit = len(set(map(_last_observation, tied))) > 1 and 2 * len(tied) >= len(unknown)

    def evidence(episode: Episode) -> _Evidence:
        if has_time_limit and len(episode) == longest:
            return _Evidence.EQUAL_LENGTH
        if episode.ended and len(episode) < (step_limit or longest):
            return _Evidence.ENDED_EARLY
        return _Evidence.NONE

    guesses = {episode: evidence(episode) for episode in unknown}
    if guesses:
        _warn(collections.Counter(guesses.values()), len(episodes), otherwise)
    terminated = {_Evidence.EQUAL_LENGTH: False, _Evidence.ENDED_EARLY: True, _Evidence.NONE: None}
    return [terminated[guesses[each]] if each in guesses else bool(each.terminated) for each in episodes]


def _last_observation(episode: Episode) -> tuple[bytes, ...]:
    return tuple(leaf[-1].tobytes() for leaf in tf.nest.flatten(episode.observations))


def _warn(counts: collections.Counter[_Evidence], total: int, otherwise: str) -> None:
    assumed = [
        f"{count} {evidence.value}" + (f", so {otherwise}" if evidence is _Evidence.NONE else "")
        for evidence, count in counts.items()
    ]
    warnings.warn(
        f"The demonstrations do not say whether {counts.total()} of their {total} episodes were terminated by the "
        f"task or cut off: {'; '.join(assumed)}. To say it, pass `terminated` to Demonstrations.from_arrays or "
        "from_table.",
        stacklevel=3,
    )
