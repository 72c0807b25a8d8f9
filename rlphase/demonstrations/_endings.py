"""What demonstrations show about how their episodes end. A short episode may be a clip, and so proves nothing."""

import collections
import enum
import warnings
from collections.abc import Sequence

import tensorflow as tf

from rlphase.demonstrations._episode import Episode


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
