"""Checks demonstrations against an agent's spaces, and converts them to the arrays that its networks take."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlphase.demonstrations._demonstrations import Demonstrations, check_demonstrations
from rlphase.demonstrations._episode import Episode
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.spaces import MASK, Actions, Leaves, Observations
from rlphase.spaces._members import Structure


def _stacked(rows: Any) -> Any:
    """Stacks a tuple of columns into one array. A reader, which knows no space, may have split a vector's rows."""
    return np.stack([_stacked(entry) for entry in rows], axis=1) if isinstance(rows, tuple) else rows


def _reshaped(rows: Any, space: Any) -> Any:
    """Adds or drops axes of size 1 to fit the space, so that `[N, 1]` can stand for `[N]`, and the reverse."""
    rows = _stacked(rows)
    if not isinstance(rows, np.ndarray):
        return rows
    fits = [size for size in rows.shape[1:] if size != 1] == [size for size in space.shape if size != 1]
    return rows.reshape(len(rows), *space.shape) if fits else rows


def _unstacked(rows: Any, space: Any) -> Any:
    """Splits arrays whose second axis runs over the entries of a Tuple."""
    if isinstance(space, spaces.Dict) and isinstance(rows, dict):
        return {key: _unstacked(part, space.spaces.get(key)) for key, part in rows.items()}
    if isinstance(space, spaces.Tuple) and isinstance(rows, np.ndarray) and rows.shape[1:2] == (len(space),):
        rows = tuple(np.moveaxis(rows, 1, 0))
    if isinstance(space, spaces.Tuple) and isinstance(rows, tuple):
        return tuple(map(_unstacked, rows, space.spaces))
    return rows


def _shaped_like_space(rows: Any, space: Any, structure: Structure) -> Any:
    """Gives recorded arrays the structure and the shapes of the space, which their reader did not know."""
    picked = zip(structure.pick(_unstacked(rows, space)), structure.leaves)
    return structure.nest([_reshaped(part, leaf.space) for part, leaf in picked])


class EncodedEpisode(NamedTuple):
    """An episode of T steps, as an agent stores its own.

    Attributes:
        episode: the episode as it was recorded.
        leaves: an array for each part of the observation, with T + 1 rows, or T without a final observation.
        masks: the legal actions for each of those rows, or None if the space has no mask.
        actions: T rows, or None if they were not asked for.
    """

    episode: Episode
    leaves: Leaves
    masks: np.ndarray | None
    actions: np.ndarray | None


def encode_episodes(
    demonstrations: Demonstrations, preprocessor: Preprocessor, *, needs_actions: bool = True
) -> list[EncodedEpisode]:
    """Encodes each episode for the preprocessor's spaces. An episode that does not fit them is named in an error."""
    check_demonstrations(demonstrations)
    if not len(demonstrations):
        raise ValueError("The demonstrations are empty. At least one step is needed.")
    encoded = []
    for episode in demonstrations:
        try:
            leaves = _encode_observations(episode, preprocessor.observations)
            masks = _encode_masks(episode, preprocessor.actions) if preprocessor.observations.has_mask else None
            actions = _encode_actions(episode, preprocessor.actions) if needs_actions else None
            if masks is not None and actions is not None:
                _check_legal(actions, masks, preprocessor.actions)
        except ValueError as error:
            raise ValueError(f"Cannot use {episode.name}: {error}") from None
        encoded.append(EncodedEpisode(episode, leaves, masks, actions))
    preprocessor.watch.check_demonstrations([each.leaves for each in encoded])
    return encoded


def _encode_observations(episode: Episode, codec: Observations) -> list[np.ndarray]:
    leaves = codec.split(
        _shaped_like_space(episode.observations, codec.space, codec), (len(episode) + episode.has_final,)
    )
    for leaf, space in zip(leaves, codec.spaces):
        if isinstance(space, spaces.Box):
            # Envs overstep their own bounds now and then, but not most of the time.
            outside = ((leaf < space.low - 1e-3) | (leaf > space.high + 1e-3)).reshape(len(leaf), -1).any(axis=1)
            if outside.mean() > 0.5:
                raise ValueError(
                    f"most of its observations lie outside {space}. Check that it comes from this env, "
                    "with the same wrappers."
                )
    return leaves


def _encode_masks(episode: Episode, codec: Actions) -> np.ndarray:
    """The episode's action masks. If it has none, every action counts as legal."""
    rows = len(episode) + episode.has_final
    if MASK not in episode.observations:
        return np.ones((rows, codec.mask_size), bool)
    return codec.masks.read(episode.observations[MASK], rows)


def _encode_actions(episode: Episode, codec: Actions) -> np.ndarray:
    if (actions := episode.actions) is None:
        raise ValueError("it has no actions. Give them, or use GAIL with GAILConfig(observations_only=True).")
    if isinstance(actions, tuple) and len(actions) == len(episode) and not isinstance(codec.space, spaces.Tuple):
        actions = np.array(actions)  # The space is no Tuple, so the tuple's entries are the steps.
    return codec.from_env(_shaped_like_space(actions, codec.space, codec.structure), (len(episode),))


def _check_legal(actions: np.ndarray, masks: np.ndarray, codec: Actions) -> None:
    """Refuses a discrete action that its step's mask rules out. A mask holds those of all discrete parts in a row."""
    discrete = actions.reshape(len(actions), -1)[:, codec.continuous_size :].astype(np.int64)
    columns = discrete + np.cumsum(codec.sizes) - codec.sizes
    legal = np.take_along_axis(masks[: len(actions)], columns, axis=1).all(axis=1)
    if not legal.all():
        raise ValueError(f"its own mask rules out its action at step {legal.argmin()}. Check that their rows match.")
