"""Single and vector envs behind one interface, which gives checked copies as `[N, ...]` arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from rlphase._storage import _format
from rlphase._types import Nest
from rlphase.envs import _info
from rlphase.envs._autoreset import Autoreset
from rlphase.envs._checks import as_reward, as_rewards, checked_reset, checked_step
from rlphase.envs._wrappers import Wrappers
from rlphase.spaces import MASK, Actions, Observations
from rlphase.spaces._members import BadRow

LONGEST_REPLAYED_EPISODE = 100_000
_FLAGS = np.array([False]), np.array([True])


class Observed(NamedTuple):
    """A batch of observations, as leaves, and the actions that are legal in them, or None."""

    leaves: list[np.ndarray]
    masks: np.ndarray | None


class EnvStep(NamedTuple):
    """What the envs did with their actions."""

    reached: Observed
    """At the end of an episode, the final observation."""
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray | None
    """None if no episode did."""
    spent: np.ndarray | None
    """The envs that spent the step on a reset, which is no transition. None if none did."""
    now: Observed
    """What the next actions are for."""
    infos: _info.Infos


def observed(observations: Observations, actions: Actions, observation: Nest, mask: Any) -> Observed:
    """One observation as a batch. A mask that is given comes before one in the observation."""
    leaves = [leaf[None] for leaf in observations.split(observation)]
    if mask is None and observations.has_mask:
        if MASK not in observation:
            raise ValueError(f"There is no observation[{MASK!r}], which the observation space has.")
        mask = observation[MASK]
    return Observed(leaves, None if mask is None else actions.as_masks(mask, 1))


def observed_batch(observations: Observations, actions: Actions, batch: Nest, masks: Any) -> Observed:
    """A user's batch of observations."""
    picked = observations.pick(batch)
    if all(np.shape(value) == space.shape for value, space in zip(picked, observations.spaces)):
        raise ValueError(
            "This takes a batch of observations, but got a single one. Give it a batch axis, as in "
            "`observation[None]`, or call `act`."
        )
    rows = len(np.atleast_1d(picked[0]))
    if masks is None and observations.has_mask:
        masks = batch.get(MASK)
    if masks is not None:
        masks = actions.as_masks(actions.by_rows(masks, rows), rows)
        actions.check_playable(masks)
    return Observed(observations.split(batch, (rows,)), masks)


class SingleEnv:
    """Also remembers how the episode came about, so that it can be played again."""

    count = 1

    def __init__(
        self, env: Any, observations: Observations, actions: Actions, *, finite_rewards: bool, wrappers: Wrappers
    ) -> None:
        self._env, self._observations, self._actions, self._wrappers = env, observations, actions, wrappers
        self._finite_rewards, self._mask_method = finite_rewards, _info.mask_method(env)
        self._origin: tuple[int | None, Any] | None = None
        self._played: list[np.ndarray] = []

    def _see(self, observation: Nest, info: dict[str, Any], *, goes_on: bool = True) -> Observed:
        mask = info.get(MASK)
        if mask is None and self._mask_method is not None:
            mask = self._mask_method()
        seen = observed(self._observations, self._actions, observation, mask)
        if goes_on and seen.masks is not None:
            self._actions.check_playable(seen.masks)
        return seen

    def reset(self, seed: int | None) -> Observed:
        self._origin, self._played = (seed, None if seed is not None else self.generator_state()), []
        self._wrappers.note_reset()
        return self._see(*checked_reset(self._env.reset(seed=seed)))

    def step(self, actions: np.ndarray) -> EnvStep:
        result = self._env.step(self._actions.first_to_env(actions))
        observation, reward, terminated, truncated, info = checked_step(result)
        reached = self._see(observation, info, goes_on=not (terminated or truncated))
        rewards = np.array([as_reward(reward, must_be_finite=self._finite_rewards)])
        if terminated or truncated:
            infos = [dict(info)]  # The env may fill the same dict again in its reset.
            return EnvStep(reached, rewards, _FLAGS[bool(terminated)], _FLAGS[True], None, self.reset(None), infos)
        if len(self._played) < LONGEST_REPLAYED_EPISODE:
            self._played.append(actions)
        else:
            self._origin = None
        return EnvStep(reached, rewards, _FLAGS[False], None, None, reached, [info])

    def generator_state(self) -> Any:
        """The state of the env's generator, or None if that is of no kind that NumPy has."""
        generator = self._env.unwrapped.np_random
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None

    def _set_generator_state(self, state: Any) -> bool:
        if state is not None and not _same_kind(self.generator_state(), state):
            self._env.unwrapped.reset(seed=0)  # Some envs make their kind of generator only when they are seeded.
        if not _same_kind(self.generator_state(), state):
            return False
        generator = self._env.unwrapped.np_random
        if isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state
        return True

    def episode(self, generator_now: Any) -> _format.PlayedEpisode | None:
        """What `play_again` needs, or None if the episode has grown too long to keep."""
        if self._origin is None:
            return None
        seed, generator = self._origin
        return {"seed": seed, "generator": generator, "actions": np.array(self._played), "generator_now": generator_now}

    def play_again(self, episode: _format.PlayedEpisode) -> tuple[Observed, float] | None:
        """Leads the env through a saved episode. Gives what it then shows and has paid; None if it went another way."""
        if episode["seed"] is None and not self._set_generator_state(episode["generator"]):
            return None
        now, total = self.reset(episode["seed"]), 0.0
        for actions in episode["actions"]:
            step = self.step(actions)
            if step.ended is not None:
                return None
            now, total = step.now, total + step.rewards.item()
        own, saved = tf.nest.flatten(self.generator_state()), tf.nest.flatten(episode["generator_now"])
        return (now, total) if len(own) == len(saved) and all(map(np.array_equal, own, saved)) else None


def _same_kind(state: Any, other: Any) -> bool:
    """Whether two states are of one kind of generator."""
    if state is None or other is None:
        return False
    return state.keys() == other.keys() and state["bit_generator"] == other["bit_generator"]


class VectorEnv:
    def __init__(
        self,
        env: Any,
        observations: Observations,
        actions: Actions,
        *,
        finite_rewards: bool,
        autoreset_mode: AutoresetMode | str | None,
    ) -> None:
        self._env, self._observations, self._actions = env, observations, actions
        self._finite_rewards, self._mask_method = finite_rewards, _info.mask_method(env)
        self.count: int = env.num_envs
        self._autoreset = Autoreset(env, autoreset_mode)

    def _see(self, batch: Nest, infos: _info.Infos) -> Observed:
        return Observed(self._observations.split(batch, (self.count,)), self._masks(batch, infos))

    def _masks(self, batch: Nest, infos: _info.Infos) -> np.ndarray | None:
        if not _info.has(infos, MASK):
            if self._observations.has_mask:
                return self._actions.as_masks(batch[MASK], self.count)
            return None if self._mask_method is None else self._stacked(self._mask_method())
        if isinstance(infos, dict) and isinstance(infos[MASK], np.ndarray) and infos[MASK].dtype.kind != "O":
            masks = self._actions.as_masks(infos[MASK], self.count)
            return masks | ~np.reshape(infos.get(f"_{MASK}", True), (-1, 1))
        return self._stacked([_info.entry(infos, MASK, index) for index in range(self.count)])

    def _stacked(self, masks: Any) -> np.ndarray:
        """From a mask for each env. One that is None allows everything."""
        if isinstance(masks, np.ndarray):
            return self._actions.as_masks(masks, self.count)
        stacked = np.ones((self.count, self._actions.mask_size), bool)
        for index, mask in enumerate(masks):
            if mask is not None:
                with _in_env(index):
                    stacked[index] = self._actions.as_masks(mask, 1)
        return stacked

    def _playable(self, now: Observed) -> Observed:
        if now.masks is None:
            return now
        idle = self._autoreset.resetting  # Their actions are ignored.
        masks = now.masks if idle is None else now.masks | idle[:, None]
        self._actions.check_playable(masks)
        return Observed(now.leaves, masks)

    def reset(self, seed: int | None) -> Observed:
        self._autoreset.resetting = None
        with _naming_the_env():
            return self._playable(self._see(*checked_reset(self._env.reset(seed=seed))))

    def step(self, actions: np.ndarray) -> EnvStep:
        batch, rewards, terminated, truncated, infos = checked_step(self._env.step(self._actions.to_env(actions)))
        terminated = np.array(terminated, bool).reshape(self.count)
        ended = terminated | np.asarray(truncated, bool).reshape(self.count)
        with _naming_the_env():
            rewards = as_rewards(rewards, self.count, must_be_finite=self._finite_rewards)
            spent = self._autoreset.follow(rewards, ended, infos)
            reached = now = self._see(batch, infos)
            if not ended.any():
                return EnvStep(reached, rewards, terminated, None, spent, self._playable(now), infos)
            if self._autoreset.mode is AutoresetMode.SAME_STEP:
                reached = self._with_finals(now, ended, infos)
            elif self._autoreset.mode is AutoresetMode.DISABLED:
                now = self._reset_some(reached, ended)
            return EnvStep(reached, rewards, terminated, ended, spent, self._playable(now), infos)

    def _with_finals(self, now: Observed, ended: np.ndarray, infos: _info.Infos) -> Observed:
        leaves, masks = [leaf.copy() for leaf in now.leaves], None if now.masks is None else now.masks.copy()
        for index in np.flatnonzero(ended).tolist():
            mask = (_info.entry(infos, "final_info", index) or {}).get(MASK)
            with _in_env(index):
                final = observed(self._observations, self._actions, _info.final_observation(infos, index), mask)
            for leaf, row in zip(leaves, final.leaves):
                leaf[index] = row[0]
            if masks is not None:
                masks[index] = True if final.masks is None else final.masks
        return Observed(leaves, masks)

    def _reset_some(self, reached: Observed, ended: np.ndarray) -> Observed:
        fresh = self._see(*checked_reset(self._env.reset(options={"reset_mask": ended.copy()})))
        same = [(new == old).reshape(self.count, -1).all(axis=1) for new, old in zip(fresh.leaves, reached.leaves)]
        self._autoreset.check_left_alone(np.logical_and.reduce(same), ended)
        for new, old in zip(fresh.leaves, reached.leaves):
            new[~ended] = old[~ended]
        if reached.masks is None:
            return fresh
        masks = np.where(ended[:, None], True if fresh.masks is None else fresh.masks, reached.masks)
        return Observed(fresh.leaves, masks)


@contextlib.contextmanager
def _in_env(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadRow(str(error), index) from None


@contextlib.contextmanager
def _naming_the_env() -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        message = str(error)
        raise ValueError(f"In env {error.row}, {message[0].lower()}{message[1:]}") from None
