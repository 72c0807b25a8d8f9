"""The one piece of code that steps envs for training."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase import _stored
from rlphase._types import Env
from rlphase.acting._actor import Actor, Situation
from rlphase.acting._statistics import Statistics
from rlphase.data._transitions import Transitions, same_leaves
from rlphase.envs._batched import SingleEnv, VectorEnv
from rlphase.envs._checks import check_env, is_vector
from rlphase.envs._tripwire import Tripwire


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
        self._envs: SingleEnv | VectorEnv = (
            VectorEnv(env, *codecs, finite_rewards=finite_rewards, autoreset_mode=autoreset_mode)
            if is_vector(env)
            else SingleEnv(env, *codecs, finite_rewards=finite_rewards)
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
        self._generator_when_left: Any = None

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
        while self.steps == start or (self.steps - start < count and not stop()):
            self._step()
        self._actor.upcoming = self._situation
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
        situation, self._situation, self._actor.upcoming = self._situation, None, None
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
        self._situation = self._actor.upcoming = None

    def leave(self) -> None:
        """Gives the env into other hands, and watches whether they move it."""
        self._actor.upcoming = None
        if self._tripwire is None and self._situation is not None:
            self._generator_when_left = self._generator_state()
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

    def _generator_state(self) -> Any:
        return self._envs.generator_state() if isinstance(self._envs, SingleEnv) else None

    def snapshot(self) -> _stored.Position:
        """What `resume` needs to go on in mid-episode, or why it cannot."""
        if not isinstance(self._envs, SingleEnv):
            return {"lost": "the episodes of a vector env cannot be played again"}
        episode = self._envs.episode(self._generator_state() if self._tripwire is None else self._generator_when_left)
        if episode is None or self._situation is None:
            return {"lost": "the episode was broken off, or too long to keep"}
        return {
            "episode": episode,
            "observation": [leaf[0, ...] for leaf in self._situation.observed.leaves],
            "state": self._situation.state,
            "chosen": self._situation.chosen,
            "return_so_far": float(self.statistics.totals[0]),
        }

    def resume(self, position: _stored.Position) -> str | None:
        """Brings the env to where a snapshot was taken. If that fails, returns the reason."""
        if "lost" in position:
            return position["lost"]
        if not isinstance(self._envs, SingleEnv):
            return "it was saved with a single env, and this is a vector env"
        observed = self._envs.play_again(position["episode"])
        if observed is None or not same_leaves([leaf[0] for leaf in observed.leaves], position["observation"]):
            return "the env went another way when its episode was played again from its generator"
        played = len(position["episode"]["actions"])
        self._first = np.array([played == 0])
        self.statistics.totals[0], self.statistics.lengths[0] = position["return_so_far"], played
        self._situation = Situation(observed, position["state"], position["chosen"])
        return None
