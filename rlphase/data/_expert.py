"""Demonstrations, held against an agent's spaces and laid out as steps."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from rlphase.data._demonstrations import Demonstrations
from rlphase.data._episode import Episode
from rlphase.data._transitions import Steps
from rlphase.spaces import Actions, Observations
from rlphase.spaces._members import Structure


def _stacked(rows: Any) -> Any:
    """Joins what was taken for the entries of a Tuple when no space was at hand."""
    return np.stack([_stacked(entry) for entry in rows], axis=1) if isinstance(rows, tuple) else rows


def _without_unit_axes(rows: Any, space: Any) -> Any:
    """Lets `(N, 1)` columns stand for `(N,)`, and the reverse."""
    rows = _stacked(rows)
    fits = isinstance(rows, np.ndarray) and [n for n in rows.shape[1:] if n != 1] == [n for n in space.shape if n != 1]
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


def _fitted(rows: Any, space: Any, structure: Structure) -> Any:
    """What was stored without knowing the space, in its nest and its shapes."""
    picked = zip(structure.pick(_unstacked(rows, space)), structure.leaves)
    return structure.nest([_without_unit_axes(part, leaf.space) for part, leaf in picked])


class Expert:
    """The steps of the demonstrations, in the agent's own form."""

    def __init__(
        self, demonstrations: Demonstrations, observations: Observations, actions: Actions, *, observations_only: bool
    ) -> None:
        self._observations, self._actions, self._observations_only = observations, actions, observations_only
        self._endings = [(len(episode), episode.terminated) for episode in demonstrations]
        leaves, chosen, rows, offset = [], [], [], 0
        for episode in demonstrations:
            try:
                leaves.append(self._leaves(episode))
                if not observations_only:
                    chosen.append(self._chosen(episode))
            except ValueError as error:
                raise ValueError(f"Cannot use {episode.name}: {error}") from None
            stored = len(leaves[-1][0])
            rows.append(offset + np.arange(stored - 1 if observations_only else len(episode)))
            offset += stored
        if not sum(map(len, rows)):
            raise ValueError("The demonstrations are empty. At least one step is needed.")
        self._rows, self._seen = np.concatenate(rows), [np.concatenate(column) for column in zip(*leaves)]
        self._taken = None if observations_only else np.concatenate(chosen)

    def _leaves(self, episode: Episode) -> list[np.ndarray]:
        codec = self._observations
        leaves = codec.split(_fitted(episode.observations, codec.space, codec), (len(episode) + episode.has_final,))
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

    def _chosen(self, episode: Episode) -> np.ndarray:
        if episode.actions is None:
            raise ValueError("it has no actions. Give them, or set GAILConfig(observations_only=True).")
        codec, actions = self._actions, episode.actions
        if isinstance(actions, tuple) and len(actions) == len(episode) and not isinstance(codec.space, spaces.Tuple):
            actions = np.array(actions)  # As many steps as entries, so only the space tells that these are rows.
        return codec.from_env(_fitted(actions, codec.space, codec.structure), (len(episode),))

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        picks = generator.integers(len(self._rows), size=count)
        before = [leaf[self._rows[picks]] for leaf in self._seen]
        if self._taken is None:
            return Steps(before, None, [leaf[self._rows[picks] + 1] for leaf in self._seen], None)
        return Steps(before, self._taken[picks], [], None)

    def termination_rate(self, step_limit: int | None) -> float:
        """The share of steps that end the task. Where the source does not say, the step limit tells."""
        if step_limit is None and any(terminated is None for _, terminated in self._endings):
            step_limit = max(length for length, _ in self._endings)
            warnings.warn(
                "The demonstrations do not say which episodes timed out, and no env has stated a step limit, so "
                f"those of {step_limit} steps are taken to have. Wrap the env in gymnasium.wrappers.TimeLimit, or "
                "pass `terminated` to Demonstrations.from_arrays.",
                stacklevel=2,
            )
        ended = sum(
            length < (step_limit or 0) if terminated is None else terminated for length, terminated in self._endings
        )
        return ended / sum(length for length, _ in self._endings)
