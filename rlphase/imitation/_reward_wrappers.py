"""Wrappers that pay a learned reward in place of the env's, which moves to `info`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._types import Nest
from rlphase.envs._batched import ArrayCodec, Observed
from rlphase.envs._checks import checked_reset, checked_step
from rlphase.envs._stepping import StepOptions, VectorStepper
from rlphase.imitation._steps import Steps
from rlphase.spaces import Actions, Leaves, Observations

Pay: TypeAlias = Callable[[Steps], np.ndarray]
"""Gives the rewards `[N]` for N steps."""

_OWN_REWARD = "env_reward"


def _require_reset(has_been_reset: bool) -> None:
    if not has_been_reset:
        raise gym.error.ResetNeeded("Call `reset` on this wrapper before `step`, so that it sees the observation.")


class LearnedReward(gym.Wrapper):
    """Pays a learned reward in a single env."""

    def __init__(self, env: Any, observations: Observations, actions: Actions, pay: Pay) -> None:
        super().__init__(env)
        self._observations = observations
        self._actions = actions
        self._pay = pay
        self._latest: Leaves = []
        """The last observation, as a batch of one."""

    def _read(self, observation: Nest) -> Leaves:
        return [leaf[None] for leaf in self._observations.split(observation)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = checked_reset(self.env.reset(seed=seed, options=options))
        self._latest = self._read(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        _require_reset(bool(self._latest))
        before = self._latest
        taken = self._actions.from_env(action)[None]
        observation, reward, terminated, truncated, info = checked_step(self.env.step(action))
        self._latest = self._read(observation)
        (paid,) = self._pay(Steps(before, taken, self._latest, np.array([bool(terminated)])))
        return observation, float(paid), terminated, truncated, info | {_OWN_REWARD: reward}


class _WithoutMasks(ArrayCodec):
    """Reads observations alone. The reward does not depend on masks, so they pass through the wrapper unchecked."""

    def read_one(self, observation: Nest, mask: Any) -> Observed:
        return Observed([leaf[None] for leaf in self._observations.split(observation)], None)

    def read_batch(self, batch: Nest, masks: Any, count: int) -> Observed:
        return Observed(self._observations.split(batch, (count,)), None)


class LearnedRewards(gym.vector.VectorWrapper):
    """Pays a learned reward in a vector env. A stepper follows the env's results, and knows its autoreset mode."""

    def __init__(
        self, env: Any, observations: Observations, actions: Actions, pay: Pay, mode: AutoresetMode | str | None
    ) -> None:
        super().__init__(env)
        self._actions = actions
        self._pay = pay
        options = StepOptions(mode, finite_rewards=False, uses_masks=False)
        self._stepper = VectorStepper(env, _WithoutMasks(observations, actions), options)
        self._has_been_reset = False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        reset_mask = (options or {}).get("reset_mask")  # The env removes it from the options.
        observations, infos = checked_reset(self.env.reset(seed=seed, options=options))
        self._stepper.read_reset(observations, infos, reset_mask)
        self._has_been_reset = True
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        _require_reset(self._has_been_reset)
        before = self._stepper.latest.leaves
        taken = self._actions.from_env(actions, (self.num_envs,))
        observations, rewards, terminated, truncated, infos = checked_step(self.env.step(actions))
        step = self._stepper.read_step(observations, rewards, terminated, truncated, infos)
        paid = self._pay(Steps(before, taken, step.reached.leaves, step.terminated)).astype(np.float64)
        if step.skipped is not None:
            paid[step.skipped] = 0.0
        return observations, paid, terminated, truncated, self._with_own_rewards(infos, rewards)

    def _with_own_rewards(self, infos: Any, rewards: Any) -> Any:
        if isinstance(infos, list):
            return [info | {_OWN_REWARD: reward} for info, reward in zip(infos, rewards)]
        return infos | {_OWN_REWARD: np.array(rewards), f"_{_OWN_REWARD}": np.ones(self.num_envs, bool)}
