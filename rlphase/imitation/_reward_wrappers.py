"""Wrappers that pay a learned reward in place of the env's."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._types import Env
from rlphase.envs._autoreset import Autoreset
from rlphase.envs._checks import checked_reset, checked_step, is_vector
from rlphase.envs._info import final_observation
from rlphase.spaces import Actions, Leaves, Observations

Pay: TypeAlias = Callable[[Leaves, np.ndarray, Leaves, np.ndarray], np.ndarray]
"""Gives the rewards `[N]` for observations, actions, next observations and terminations, in the agent's form."""

_OWN_REWARD = "env_reward"


def rewarded(
    env: Env, observations: Observations, actions: Actions, pay: Pay, autoreset_mode: AutoresetMode | str | None
) -> Env:
    if is_vector(env):
        return LearnedRewards(env, observations, actions, pay, autoreset_mode)
    return LearnedReward(env, observations, actions, pay)


def _after_reset(seen: Leaves | None) -> Leaves:
    if seen is None:
        raise gym.error.ResetNeeded("Call `reset` on this wrapper before `step`, so that it sees the observation.")
    return seen


class LearnedReward(gym.Wrapper):
    def __init__(self, env: Any, observations: Observations, actions: Actions, pay: Pay) -> None:
        super().__init__(env)
        self._observations, self._actions, self._pay = observations, actions, pay
        self._seen: Leaves | None = None

    def _leaves(self, observation: Any) -> Leaves:
        return [np.array(leaf)[None] for leaf in self._observations.split(observation)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = checked_reset(self.env.reset(seed=seed, options=options))
        self._seen = self._leaves(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        before, chosen = _after_reset(self._seen), self._actions.from_env(action)[None]
        observation, reward, terminated, truncated, info = checked_step(self.env.step(action))
        self._seen = self._leaves(observation)
        paid = self._pay(before, chosen, self._seen, np.array([bool(terminated)]))
        return observation, float(paid[0]), terminated, truncated, info | {_OWN_REWARD: reward}


class LearnedRewards(gym.vector.VectorWrapper):
    def __init__(
        self, env: Any, observations: Observations, actions: Actions, pay: Pay, mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        self._observations, self._actions, self._pay = observations, actions, pay
        self._autoreset = Autoreset(env, mode)
        self._seen: Leaves | None = None

    def _leaves(self, observations: Any) -> Leaves:
        return [np.array(leaf) for leaf in self._observations.split(observations, (self.num_envs,))]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        is_reset = np.array((options or {}).get("reset_mask", True))
        observations, infos = checked_reset(self.env.reset(seed=seed, options=options))
        self._seen = self._leaves(observations)
        if self._autoreset.resetting is not None:
            self._autoreset.resetting = self._autoreset.resetting & ~is_reset
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        before, chosen = _after_reset(self._seen), self._actions.from_env(actions, (self.num_envs,))
        observations, rewards, terminated, truncated, infos = checked_step(self.env.step(actions))
        self._seen = self._leaves(observations)
        ends_task = np.array(terminated, bool)
        spent = self._autoreset.follow(np.asarray(rewards), np.logical_or(ends_task, truncated), infos)
        paid = self._pay(before, chosen, self._reached(self._seen, ends_task, infos), ends_task).astype(np.float64)
        if spent is not None:
            paid[spent] = 0.0
        return observations, paid, terminated, truncated, self._with_own_rewards(infos, rewards)

    def _reached(self, seen: Leaves, terminated: np.ndarray, infos: Any) -> Leaves:
        """With the final observations of the envs that have terminated, and have been reset in the same step."""
        if self._autoreset.mode is not AutoresetMode.SAME_STEP:
            return seen
        reached = [leaf.copy() for leaf in seen]
        for index in np.flatnonzero(terminated).tolist():
            for leaf, final in zip(reached, self._observations.split(final_observation(infos, index))):
                leaf[index] = final
        return reached

    def _with_own_rewards(self, infos: Any, rewards: Any) -> Any:
        if isinstance(infos, list):
            return [info | {_OWN_REWARD: reward} for info, reward in zip(infos, rewards)]
        return infos | {_OWN_REWARD: np.array(rewards), f"_{_OWN_REWARD}": np.ones(self.num_envs, bool)}
