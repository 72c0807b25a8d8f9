"""The one place where envs are stepped, for training, evaluation and recording alike."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from rlphase._types import Env, Nest
from rlphase.envs import _info
from rlphase.envs._autoreset import Autoreset
from rlphase.envs._batched import Codec, Observed, errors_in_row
from rlphase.envs._checks import as_reward, as_rewards, checked_reset, checked_step, is_vector
from rlphase.envs._episode_recorder import mend_vector_recorders
from rlphase.envs._mask_finder import MaskFinder
from rlphase.spaces import MASK
from rlphase.spaces._members import RowError

_FALSE = np.array([False])
_TRUE = np.array([True])


class EnvStep(NamedTuple):
    """What one step brought, with a row for each env. The flags that are None would be false in every row."""

    reached: Observed
    """The observations that the actions led to. At the end of an episode, that is the final one."""
    rewards: np.ndarray
    """In float64."""
    terminated: np.ndarray
    ended: np.ndarray | None
    """Terminated or truncated."""
    skipped: np.ndarray | None
    """The rows that have no transition in this step, such as envs that used it to reset."""
    infos: _info.Infos
    """As the envs gave them, so they are valid only until `observe_next`."""


class StepOptions(NamedTuple):
    """How envs are stepped.

    Attributes:
        autoreset_mode: that of a vector env which does not state it.
        finite_rewards: whether to refuse rewards that are NaN or infinite.
        uses_masks: whether to warn of a mask that the env offers where it is not read.
    """

    autoreset_mode: AutoresetMode | str | None = None
    finite_rewards: bool = True
    uses_masks: bool = True


class Stepper(abc.ABC):
    """Steps an env of any kind as a batch. After `reset`, call `step` and `observe_next` in turn.

    Attributes:
        count: the number of rows.
        waiting: the rows whose next action will be ignored, or None if there are none.
        takes_turns: whether a row may be waiting in the middle of a transition, as a player does for the others.
        rows_per_env: how many neighbouring rows act on one env, as the players of a game do.
    """

    count = 1
    waiting: np.ndarray | None = None
    takes_turns = False
    rows_per_env = 1

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Observed:
        """Starts a new episode in every row."""

    @abc.abstractmethod
    def step(self, actions: Any) -> EnvStep:
        """Takes an action in each row, in the form that the codec expects."""

    @abc.abstractmethod
    def observe_next(self, step: EnvStep) -> Observed:
        """The observations that the next actions are for. Resets the envs that have ended and need it."""

    def absent_rows(self) -> Sequence[tuple[int, int]]:
        """The rows that had no episode in a game that the last step finished, each with a row that had one."""
        return ()


class EnvWithStepper(gym.vector.VectorEnv, abc.ABC):
    """Has the spaces and the size of a vector env, but is stepped in a way of its own, as `rlphase.Players` is."""

    @abc.abstractmethod
    def __rlphase_steppers__(self, codec: Codec, options: StepOptions, *, evaluating: bool) -> list[Stepper]:
        """The stepper to train with; or those to evaluate with, which then share the episodes evenly."""


def steppers_for(env: Env, codec: Codec, options: StepOptions, *, evaluating: bool = False) -> list[Stepper]:
    """The steppers of an env. There is exactly one, except in the evaluation of an `EnvWithStepper`."""
    if isinstance(env, EnvWithStepper):
        return env.__rlphase_steppers__(codec, options, evaluating=evaluating)
    return [VectorStepper(env, codec, options) if is_vector(env) else SingleStepper(env, codec, options)]


class SingleStepper(Stepper):
    """Steps a Gymnasium env as a batch of one."""

    def __init__(self, env: Any, codec: Codec, options: StepOptions) -> None:
        self._env = env
        self._codec = codec
        self._finite_rewards = options.finite_rewards
        self._masks = MaskFinder(env, warn=options.uses_masks)

    def reset(self, seed: int | None) -> Observed:
        observation, info = checked_reset(self._env.reset(seed=seed))
        return self._codec.playable(self._codec.read_one(observation, self._masks.of_env(info)), None)

    def step(self, actions: Any) -> EnvStep:
        observation, reward, terminated, truncated, info = checked_step(self._env.step(self._codec.action(actions)))
        reached = self._codec.read_one(observation, self._masks.of_env(info))
        rewards = np.array([as_reward(reward, must_be_finite=self._finite_rewards)])
        if terminated or truncated:
            return EnvStep(reached, rewards, _TRUE if terminated else _FALSE, _TRUE, None, [info])
        if reached.masks is not None:
            self._codec.playable(reached, None)
        return EnvStep(reached, rewards, _FALSE, None, None, [info])

    def observe_next(self, step: EnvStep) -> Observed:
        return step.reached if step.ended is None else self.reset(None)


class VectorStepper(Stepper):
    """Steps a Gymnasium vector env, in any autoreset mode.

    A wrapper, whose caller does the stepping, can pass on what its env returns to `read_reset` and `read_step`.

    Attributes:
        latest: the observations that the env gave last. In "SameStep" mode, those of ended envs are of a new episode.
    """

    latest: Observed

    def __init__(self, env: Any, codec: Codec, options: StepOptions) -> None:
        self.count = int(env.num_envs)
        self._env = env
        self._codec = codec
        self._finite_rewards = options.finite_rewards
        self._masks = MaskFinder(env, warn=options.uses_masks)
        self._autoreset = Autoreset(env, options.autoreset_mode)

    def reset(self, seed: int | None) -> Observed:
        self.read_reset(*checked_reset(self._env.reset(seed=seed)))
        with _naming_the_env:
            return self._codec.playable(self.latest, None)

    def read_reset(self, batch: Nest, infos: _info.Infos, reset_mask: np.ndarray | None = None) -> None:
        """Takes in the result of a reset of all envs, or of those in `reset_mask`."""
        self.waiting = None if reset_mask is None or self.waiting is None else self.waiting & ~reset_mask
        with _naming_the_env:
            self.latest = self._read(batch, infos)

    def step(self, actions: Any) -> EnvStep:
        return self.read_step(*checked_step(self._env.step(self._codec.action_batch(actions))))

    def read_step(self, batch: Nest, rewards: Any, terminated: Any, truncated: Any, infos: _info.Infos) -> EnvStep:
        """Takes in the result of a step."""
        terminated = np.array(terminated, bool).reshape(self.count)
        ended = terminated | np.asarray(truncated, bool).reshape(self.count)
        resetting = self.waiting
        self.waiting = None
        with _naming_the_env:
            rewards = as_rewards(rewards, self.count, must_be_finite=self._finite_rewards)
            if resetting is not None:
                self._autoreset.check_reset_step(resetting, rewards, ended)
                rewards[resetting] = 0.0  # A wrapper may have added to them.
            self.latest = reached = self._read(batch, infos)
            if not ended.any():
                return EnvStep(reached, rewards, terminated, None, resetting, infos)
            self._autoreset.check_ending(infos, int(ended.argmax()))
            if self._autoreset.mode is AutoresetMode.NEXT_STEP:
                self.waiting = ended
            elif self._autoreset.mode is AutoresetMode.SAME_STEP:
                rows = np.flatnonzero(ended).tolist()
                reached = reached.with_rows(rows, Observed.join([self._read_final(infos, row) for row in rows]))
            return EnvStep(reached, rewards, terminated, ended, resetting, infos)

    def observe_next(self, step: EnvStep) -> Observed:
        with _naming_the_env:
            if step.ended is not None and self._autoreset.mode is not AutoresetMode.NEXT_STEP:
                with mend_vector_recorders(self._env, step.ended):
                    if self._autoreset.mode is AutoresetMode.DISABLED:
                        self._reset_some(step.ended)
            return self._codec.playable(self.latest, self.waiting)

    def _read(self, batch: Nest, infos: _info.Infos) -> Observed:
        return self._codec.read_batch(batch, self._masks.of_envs(infos, self.count), self.count)

    def _read_final(self, infos: _info.Infos, row: int) -> Observed:
        with errors_in_row(row):
            return self._codec.read_one(_info.final_observation(infos, row), _info.final_entry(infos, MASK, row))

    def _reset_some(self, ended: np.ndarray) -> None:
        before = self.latest
        after = self._read(*checked_reset(self._env.reset(options={"reset_mask": ended.copy()})))

        def is_unchanged(row: int) -> bool:
            pairs = zip(before.leaves, after.leaves)
            return all(data_equivalence(old[row], new[row], exact=True) for old, new in pairs)

        self._autoreset.check_partial_reset(ended, is_unchanged)
        self.latest = before.with_rows(ended, after.take(ended))


class _NamingTheEnv:
    """A block in which an error about one row of a batch says which env that is."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RowError):
            message = str(error)
            raise ValueError(f"In env {error.row}, {message[0].lower()}{message[1:]}") from None


_naming_the_env = _NamingTheEnv()
