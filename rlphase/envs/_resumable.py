"""Brings a single env back to the middle of a saved episode, by taking the same actions from the same start."""

from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._storage import _format
from rlphase.envs._batched import Codec, Observed
from rlphase.envs._stepping import EnvStep, SingleStepper, StepOptions
from rlphase.envs._wrappers import WrapperStatistics

LONGEST_REPLAYED_EPISODE = 100_000


class ResumableStepper(SingleStepper):
    """Steps a single env, and remembers how the present episode came about."""

    def __init__(self, env: Any, codec: Codec, options: StepOptions, wrappers: WrapperStatistics) -> None:
        super().__init__(env, codec, options)
        self._wrappers = wrappers
        self._seed: int | None = None
        self._generator_at_reset: Any = None
        self._actions: list[np.ndarray] | None = None
        """Those of the present episode. None before the first, and once there are too many to keep."""

    def reset(self, seed: int | None) -> Observed:
        self._seed = seed
        self._generator_at_reset = self.generator_state() if seed is None else None
        self._actions = []
        self._wrappers.note_reset()
        return super().reset(seed)

    def step(self, actions: np.ndarray) -> EnvStep:
        step = super().step(actions)
        if self._actions is not None and len(self._actions) < LONGEST_REPLAYED_EPISODE:
            self._actions.append(actions)
        else:
            self._actions = None
        return step

    def generator_state(self) -> Any:
        """The state of the env's generator, or None if that is of no kind that NumPy has."""
        generator = self._env.unwrapped.np_random
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None

    def episode(self, generator_now: Any) -> _format.PlayedEpisode | None:
        """What `play_again` needs, or None if the episode has grown too long to keep."""
        if self._actions is None:
            return None
        return {
            "seed": self._seed,
            "generator": self._generator_at_reset,
            "actions": np.array(self._actions),
            "generator_now": generator_now,
        }

    def play_again(self, episode: _format.PlayedEpisode) -> tuple[Observed, float] | None:
        """Leads the env through a saved episode. Gives its observation and return, or None if it went another way."""
        if episode["seed"] is None and not self._set_generator_state(episode["generator"]):
            return None
        now = self.reset(episode["seed"])
        total = 0.0
        for actions in episode["actions"]:
            step = self.step(actions)
            if step.ended is not None:
                return None
            now = step.reached
            total += step.rewards.item()
        return (now, total) if _same_state(self.generator_state(), episode["generator_now"]) else None

    def _set_generator_state(self, state: Any) -> bool:
        """Returns False if the env's generator is of another kind than the state."""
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


def _same_kind(state: Any, other: Any) -> bool:
    """Whether two states are of one kind of generator."""
    if state is None or other is None:
        return False
    return state.keys() == other.keys() and state["bit_generator"] == other["bit_generator"]


def _same_state(state: Any, other: Any) -> bool:
    parts = tf.nest.flatten(state)
    other_parts = tf.nest.flatten(other)
    return len(parts) == len(other_parts) and all(map(np.array_equal, parts, other_parts))
