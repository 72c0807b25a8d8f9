"""The one piece of code that steps envs for training."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._storage import _format
from rlphase._types import Env
from rlphase.acting._actor import Actor, Situation
from rlphase.acting._episodes import Statistics
from rlphase.envs._batched import SingleEnv, VectorEnv
from rlphase.envs._checks import check_env, is_vector
from rlphase.envs._transitions import Transitions, same_leaves
from rlphase.envs._tripwire import Tripwire
from rlphase.envs._wrappers import Wrappers, WrapperState


class Snapshot(_format.Position, total=False):
    wrappers: WrapperState
    """There if the env's wrappers keep any numbers, also beside `lost`."""


class _EnvState(NamedTuple):
    generator: Any
    wrappers: WrapperState | None


class Collector:
    """Steps an env or a vector env with an exploring actor, and gives true `Transitions` in any autoreset mode.

    Iterating over it gives those of each step, for ever.

    Args:
        env: its first reset is seeded from `generator`.
        actor: an agent's `actor`.
        generator: draws the exploration.
        autoreset_mode: that of a vector env which does not state it.
        finite_rewards: whether to refuse rewards that are NaN or infinite.

    Attributes:
        steps: the count that exploration's schedules are read at. Each transition adds one.
        statistics: the episodes that have ended.
    """

    def __init__(
        self,
        env: Env,
        actor: Actor,
        generator: np.random.Generator,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        finite_rewards: bool = True,
    ) -> None:
        codecs = actor.preprocessor.observations, actor.preprocessor.actions
        check_env(env, codecs[0].space, codecs[1].space)
        self._wrappers = Wrappers(env)
        self._envs: SingleEnv | VectorEnv = (
            VectorEnv(env, *codecs, finite_rewards=finite_rewards, autoreset_mode=autoreset_mode)
            if is_vector(env)
            else SingleEnv(env, *codecs, finite_rewards=finite_rewards, wrappers=self._wrappers)
        )
        self.env, self.count, self.steps = env, self._envs.count, 0
        self._actor, self._generator, self._start = actor, generator, actor.flat_state(None, 1)
        self._env_ids, self._none_first = np.arange(self.count), np.zeros(self.count, bool)
        self.statistics = Statistics(self.count)
        self._situation: Situation | None = None
        """None before the first reset, and whenever it is not known where the envs stand."""
        self._first = ~self._none_first
        self._collected: list[Transitions] = []
        self._tripwire: Tripwire | None = None
        self._state_when_left = _EnvState(None, None)

    def __iter__(self) -> Iterator[Transitions]:
        while True:
            yield self.collect(1)

    def collect(self, count: int, stop: Callable[[], bool] = bool) -> Transitions:
        """At least `count` transitions, or as many as there are once `stop()` is true after a step."""
        if self._tripwire is not None:
            self.take_back()
        if self._situation is None:
            self._reset()
        start = self.steps
        self._actor.runtime.hold_weights()
        try:
            while self.steps == start or (self.steps - start < count and not stop()):
                self._step()
        finally:
            self._actor.runtime.release_weights()
        collected, self._collected = self._collected, []
        return Transitions.join(collected)

    def leftovers(self) -> Transitions | None:
        """What `collect` had gathered when an error ended it."""
        collected, self._collected = self._collected, []
        return Transitions.join(collected) if collected else None

    def _reset(self) -> None:
        observed = self._envs.reset(int(self._generator.integers(2**31)))
        self.statistics.totals[:] = self.statistics.lengths[:] = 0
        self._first = ~self._none_first
        self._situation = Situation(observed, self._actor.flat_state(None, self.count))

    def _step(self) -> None:
        situation, self._situation = self._situation, None
        assert situation is not None
        actions, state = self._actor.select_actions(situation, self._generator, self.steps)
        step = self._envs.step(actions)
        self.statistics.add(step)
        transitions = Transitions(
            self._env_ids,
            self._first,
            *situation.observed,
            situation.state,
            actions,
            step.rewards.astype(np.float32),
            step.terminated,
            *step.reached,
            state,
            situation.random,
        )
        starting = step.ended
        if step.spent is not None:
            transitions = transitions.take(~step.spent)
            starting = step.spent if starting is None else starting | step.spent
        if starting is not None and state:
            state = [leaf.copy() for leaf in state]
            for leaf, initial in zip(state, self._start):
                leaf[starting] = initial
        self._first = self._none_first if starting is None else starting
        self._collected.append(transitions)
        self.steps += len(transitions.env_ids)
        self._situation = Situation(step.now, state)

    def break_off(self) -> None:
        """Starts new episodes at the next step."""
        self._situation = None

    def leave(self) -> None:
        """Gives the env into other hands, and watches whether they move it."""
        if self._tripwire is None and self._situation is not None:
            self._state_when_left = self._env_state()
            self._tripwire = Tripwire(self.env)

    def take_back(self) -> bool:
        """Ends `leave`. If the env has been moved, its episodes are broken off, and this returns True."""
        tripwire, self._tripwire = self._tripwire, None
        if tripwire is None:
            return False
        tripwire.remove()
        if tripwire.tripped:
            self.break_off()
        return tripwire.tripped

    def _env_state(self) -> _EnvState:
        generator = self._envs.generator_state() if isinstance(self._envs, SingleEnv) else None
        return _EnvState(generator, self._wrappers.state())

    def snapshot(self) -> Snapshot:
        """What `resume` needs to go on in mid-episode, or why it cannot."""
        state = self._env_state() if self._tripwire is None else self._state_when_left
        snapshot = self._place_in_episode(state.generator)
        if state.wrappers is not None:
            snapshot["wrappers"] = state.wrappers
        return snapshot

    def _place_in_episode(self, generator_state: Any) -> Snapshot:
        if not isinstance(self._envs, SingleEnv):
            return {"lost": "the episodes of a vector env cannot be played again"}
        episode = self._envs.episode(generator_state)
        if episode is None or self._situation is None:
            return {"lost": "the episode was broken off, or too long to keep"}
        return {
            "episode": episode,
            "observation": [leaf[0, ...] for leaf in self._situation.observed.leaves],
            "state": self._situation.state,
            "chosen": self._situation.chosen,
            "return_so_far": float(self.statistics.totals[0]),
        }

    def resume(self, snapshot: Snapshot) -> None:
        """Brings the env to where a snapshot was taken, and warns of what it cannot bring back."""
        wrappers = snapshot.get("wrappers")
        if wrappers is not None:
            self._wrappers.set_statistics(wrappers["statistics_at_reset"])
        if (lost := self._play_again(snapshot)) is not None:
            if wrappers is not None:
                self._wrappers.set_statistics(wrappers["statistics"])
            warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {lost}.", stacklevel=2)
        elif differences := self._wrappers.differences(wrappers):
            warnings.warn(
                f"The agent is restored exactly, but the env's wrappers are not: {', '.join(differences)} held other "
                "values when it was saved. If they affect observations or rewards, save and restore them yourself.",
                stacklevel=2,
            )

    def _play_again(self, position: _format.Position) -> str | None:
        """If it fails, returns the reason."""
        if "lost" in position:
            return position["lost"]
        if not isinstance(self._envs, SingleEnv):
            return "it was saved with a single env, and this is a vector env"
        observed, total = self._envs.play_again(position["episode"]) or (None, 0.0)
        if observed is None or not same_leaves([leaf[0] for leaf in observed.leaves], position["observation"]):
            return "the env went another way when its episode was played again from its generator"
        if not np.isclose(total, position["return_so_far"], equal_nan=True):
            return (
                "the env paid other rewards when its episode was played again, so it keeps something between episodes"
            )
        played = len(position["episode"]["actions"])
        self._first = np.array([played == 0])
        self.statistics.totals[0], self.statistics.lengths[0] = position["return_so_far"], played
        self._situation = Situation(observed, position["state"], position["chosen"])
        return None
