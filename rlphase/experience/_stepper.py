"""The one piece of code that steps environments for training."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from rlphase.experience._envs import SingleEnv, VectorEnv, fingerprint, mark_used
from rlphase.experience._transitions import Sight, Transition, same_leaves
from rlphase.spaces import Actions, Observations


class Stepper:
    """Steps an env or a vector env, and gives true transitions, whatever the autoreset mode.

    Attributes:
        sights: what each env shows now.
        state: the policy's state for each env, as flat `[N, ...]` arrays.
        plan: the policy's actions and next state for these sights, if an update has already computed them.
        returns: of the episodes that have ended. Whoever reads them clears them.
    """

    def __init__(self, env: Any, observations: Observations, actions: Actions, initial_state: list[np.ndarray]) -> None:
        kind = VectorEnv if isinstance(env, gym.vector.VectorEnv) else SingleEnv
        self._envs, self._actions, self._initial_state = kind(env, observations, actions), actions, initial_state
        self._env, self._left_as, self._sound = env, "", False
        self.count = self._envs.count
        self.state = [np.repeat(leaf, self.count, axis=0) for leaf in initial_state]
        self.sights: list[Sight] = []
        self.plan: list[np.ndarray] | None = None
        self.returns: list[float] = []
        self._first, self._so_far = [True] * self.count, [0.0] * self.count
        self._episode: dict[str, Any] | None = None
        mark_used(env)

    def start(self, seed: int) -> None:
        self._look_at(self._envs.reset(seed))

    def _look_at(self, sights: list[Sight]) -> None:
        for sight in sights:
            if sight.mask is not None:
                self._actions.check_playable(sight.mask)
        self.sights, self._sound = sights, True

    def step(self, actions: np.ndarray, next_state: list[np.ndarray]) -> list[Transition]:
        self._sound, self.plan = False, None
        outcomes = self._envs.step(actions)
        transitions, state = [], [leaf.copy() for leaf in next_state]
        for index, (after, reward, terminated, ended, _) in enumerate(outcomes):
            if after is not None:
                before, first = self.sights[index], self._first[index]
                states = [leaf[index] for leaf in self.state], [leaf[index] for leaf in next_state]
                transitions.append(Transition(index, first, before, actions[index], reward, after, terminated, *states))
                self._so_far[index] += reward
            self._first[index] = ended or after is None
            if ended:
                self.returns.append(self._so_far[index])
                self._so_far[index] = 0.0
            if self._first[index]:
                for leaf, initial in zip(state, self._initial_state):
                    leaf[index] = initial[0]
        self.state = state
        self._look_at([outcome.now for outcome in outcomes])
        return transitions

    def __enter__(self) -> "Stepper":
        return self

    def __exit__(self, *_: object) -> None:
        """Notes how the env was left, since the user may use it before training goes on."""
        if self._sound:
            with contextlib.suppress(OSError, EOFError):  # Ctrl-C also ends the processes of an async env.
                self._episode, self._left_as = self.snapshot(), fingerprint(self._env)

    def go_on_with(self, env: Any) -> bool:
        """Whether `env` is the env that was left, and still in the same episodes."""
        if not (self._sound and self._env is env and self._left_as == fingerprint(env)):
            return False
        self._left_as = ""
        return True

    def snapshot(self) -> dict[str, Any]:
        """What `resume` needs to go on in mid-episode, or why it cannot."""
        if self._left_as and self._episode is not None:
            return self._episode
        if not isinstance(self._envs, SingleEnv):
            return {"lost": "the episodes of a vector env cannot be played again"}
        episode = self._envs.episode() if self._sound else None
        if episode is None:
            return {"lost": "the episode was broken off, or too long to keep"}
        return {
            "episode": episode,
            "observation": list(self.sights[0].leaves),
            "state": self.state,
            "plan": self.plan,
            "return": self._so_far[0],
        }

    def resume(self, snapshot: dict[str, Any]) -> str | None:
        """Brings a new env to where a snapshot was taken. If that fails, returns the reason."""
        if "lost" in snapshot:
            return str(snapshot["lost"])
        if not isinstance(self._envs, SingleEnv):
            return "it was saved with a single env, and this is a vector env"
        sight = self._envs.play_again(snapshot["episode"])
        if sight is None or not same_leaves(sight.leaves, snapshot["observation"]):
            return "the env went another way when its episode was played again from its generator"
        self._look_at([sight])
        self.state, self.plan = snapshot["state"], snapshot["plan"]
        self._first, self._so_far = [not len(snapshot["episode"]["actions"])], [snapshot["return"]]
        return None
