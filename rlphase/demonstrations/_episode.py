"""One demonstrated episode, and the checks that need no env."""

import collections
import dataclasses
import enum
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """T steps of an expert.

    Attributes:
        observations: `[T + 1, ...]`, or a dict or tuple of such arrays; `[T, ...]` if the source kept no
            final observation.
        actions: `[T, ...]`, or a dict or tuple of such arrays; or None.
        rewards: `[T]`, or None.
        terminated: True if the task ended it, False if time ran out, None if the source does not say.
        ended: True if the source says that the env ended it, in one way or the other, and so that it is no clip.
    """

    observations: Any
    actions: Any
    rewards: Any
    terminated: bool | None
    ended: bool = dataclasses.field(default=False, repr=False, kw_only=True)
    name: str = dataclasses.field(default="an episode", repr=False, kw_only=True)
    """What errors call it."""

    def __len__(self) -> int:
        if self.actions is None:
            return len(tf.nest.flatten(self.observations)[0]) - 1
        return len(tf.nest.flatten(self.actions)[0])

    @property
    def has_final(self) -> bool:
        return len(tf.nest.flatten(self.observations)[0]) > len(self)


Found: TypeAlias = Iterator[tuple[Episode, bool]]
"""What a reader yields: each episode, unchecked, and whether its format gives it a final observation."""


def _numbers(name: str, values: Any, finite: bool = True) -> np.ndarray:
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


def nested(name: str, values: Any, *, finite: bool = True) -> Any:
    """Arrays in the nest of the space, from that or from a list with a nest for each step."""
    if isinstance(values, list) and values and isinstance(values[0], Mapping):
        values = {key: [step[key] for step in values] for key in values[0]}
    elif isinstance(values, list) and values and isinstance(values[0], tuple):
        values = tuple(map(list, zip(*values)))
    if isinstance(values, Mapping):
        return {key: nested(name, entry, finite=finite) for key, entry in values.items()}
    if isinstance(values, tuple):
        return tuple(nested(name, entry, finite=finite) for entry in values)
    return _numbers(name, values, finite)


def as_flags(name: str, values: Any) -> np.ndarray:
    flags = np.ravel(values)
    if flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"`{name}` must be true or false, or 1 or 0; got {values!r:.60}.")
    return flags != 0


def _terminated(values: Any, steps: int) -> bool:
    """From one flag for the episode, or one for each of its steps or observations."""
    flags = as_flags("terminated", values)
    if len(flags) not in (1, steps, steps + 1):
        raise ValueError(f"`terminated` has {len(flags)} flags for {steps} steps, but needs one, or one for each step.")
    if len(flags) > 1 and flags[: steps - 1].any():
        raise ValueError(f"it is `terminated` at step {flags.argmax()}, but goes on to step {steps - 1}.")
    return bool(flags.any())


def _has_columns(values: Any, steps: int) -> bool:
    """Whether it is a nest of arrays that each have a row for every step."""
    if isinstance(values, Mapping | tuple):
        return all(_has_columns(part, steps) for part in (values.values() if isinstance(values, Mapping) else values))
    return (isinstance(values, list) or np.ndim(values) > 0) and len(values) == steps


def _actions(values: Any, steps: int, finite: bool) -> Any:
    """One array where they make one, as the rows of a Tuple of scalars do. Else the nest of the space."""
    if isinstance(values, Mapping) or (isinstance(values, tuple) and values and _has_columns(values, steps)):
        return nested("actions", values, finite=finite)
    try:
        return _numbers("actions", values, finite)
    except ValueError:
        if isinstance(values, tuple) or (
            isinstance(values, list) and values and isinstance(values[0], tuple | Mapping)
        ):
            return nested("actions", values, finite=finite)
        raise


def _rewards(values: Any) -> np.ndarray | None:
    """An env or a log that has no rewards may give NaN for every one."""
    rewards = _numbers("rewards", values, finite=False).astype(np.float64).ravel()
    return None if rewards.size and np.isnan(rewards).all() else _numbers("rewards", rewards)


def checked(episode: Episode, *, has_final: bool, finite: bool = True) -> Episode:
    """A copy in arrays, or a ValueError that says what is wrong with the episode."""
    observations = nested("observations", episode.observations, finite=finite)
    if not (leaves := tf.nest.flatten(observations)):
        raise ValueError("it has no observations.")
    episode = Episode(
        observations,
        None if episode.actions is None else _actions(episode.actions, len(leaves[0]) - has_final, finite),
        None if episode.rewards is None else _rewards(episode.rewards),
        episode.terminated,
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
    """Each value says what is assumed of such episodes, and why."""

    EQUAL_LENGTH = "taken as cut off, for stopping after the same number of steps"
    ENDED_EARLY = "taken as terminated, because the env ended them early"
    NONE = "with no evidence either way"


def endings(episodes: Sequence[Episode], step_limit: int | None, otherwise: str) -> list[bool | None]:
    """Whether the task ended each episode, or None where nothing shows it. It warns of what it assumes.

    Args:
        step_limit: the env's, if it is known.
        otherwise: what the caller does with None, for the warning.
    """
    unknown = [each for each in episodes if each.terminated is None and len(each) != step_limit]
    longest = max(map(len, episodes))
    tied = [each for each in unknown if len(each) == longest]
    # A task that always takes equally long, such as a maze, at least ends in the same place.
    is_cut = len(set(map(_last_observation, tied))) > 1 and 2 * len(tied) >= len(unknown)

    def evidence(episode: Episode) -> _Evidence:
        if is_cut and len(episode) == longest:
            return _Evidence.EQUAL_LENGTH
        if episode.ended and len(episode) < (step_limit or longest):
            return _Evidence.ENDED_EARLY
        return _Evidence.NONE

    found = {episode: evidence(episode) for episode in unknown}
    if found:
        _warn(collections.Counter(found.values()), len(episodes), otherwise)
    verdicts = {_Evidence.EQUAL_LENGTH: False, _Evidence.ENDED_EARLY: True, _Evidence.NONE: None}
    return [verdicts[found[episode]] if episode in found else bool(episode.terminated) for episode in episodes]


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
