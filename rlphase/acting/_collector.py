"""Gathers the transitions that an agent trains on."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._storage import _format
from rlphase._types import Env
from rlphase.acting._actor import Actor, Situation
from rlphase.acting._episodes import Statistics
from rlphase.envs._batched import ArrayCodec
from rlphase.envs._checks import check_env, is_vector, space_of
from rlphase.envs._episode_recorder import EpisodeRecorder
from rlphase.envs._resumable import ResumableStepper
from rlphase.envs._stepping import StepOptions, Stepper, steppers_for
from rlphase.envs._transitions import Transitions, same_leaves
from rlphase.envs._watcher import EnvWatcher
from rlphase.envs._wrappers import WrapperState, WrapperStatistics


class Snapshot(_format.Position, total=False):
    """Where a collector stands in its env, as a checkpoint keeps it."""

    wrappers: WrapperState
    """There if the env's wrappers have running statistics, also beside `lost`."""


class _EnvState(NamedTuple):
    """What a snapshot takes from the env itself."""

    generator: Any
    wrappers: WrapperState | None


_Decision: TypeAlias = tuple[np.ndarray, list[np.ndarray], np.ndarray | None]
"""What the actor made of a batch of observations: the `actions`, `next_states` and `random` of `Transitions`."""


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
        count: the number of envs.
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
        observations = actor.preprocessor.observations
        actions = actor.preprocessor.actions
        check_env(env, observations.space, actions.space)
        codec = ArrayCodec(observations, actions, space_of(env, "action"))
        options = StepOptions(autoreset_mode, finite_rewards)
        self._wrappers = WrapperStatistics(env)
        self._stepper: Stepper
        if is_vector(env):
            (self._stepper,) = steppers_for(env, codec, options)
        else:
            self._stepper = ResumableStepper(env, codec, options, self._wrappers)

        self.env = env
        self.count = self._stepper.count
        self.steps = 0
        self.statistics = Statistics(self.count, EpisodeRecorder(env))
        self._actor = actor
        self._generator = generator
        self._env_ids = np.arange(self.count)
        self._no_rows = np.zeros(self.count, bool)

        self._situation: Situation | None = None
        """What the next actions are for. None before the first reset, and whenever the envs' state is unknown."""
        self._first = ~self._no_rows
        """The rows whose next transition starts an episode."""
        self._decision: _Decision | None = None
        """The one of the last step."""
        self._collected: list[Transitions] = []
        self._watcher: EnvWatcher | None = None
        """There between `leave` and `take_back`."""
        self._state_when_left = _EnvState(None, None)

    def __iter__(self) -> Iterator[Transitions]:
        while True:
            yield self.collect(1)

    def collect(self, count: int, stop: Callable[[], bool] = bool) -> Transitions:
        """At least `count` transitions, or as many as there are once `stop()` is true after a step."""
        if self._watcher is not None:
            self.take_back()
        if self._situation is None:
            self._reset()
        start = self.steps
        # For one step, holding the weights would only cost time.
        with self._actor.runtime.weights.holding() if count > self.count else contextlib.nullcontext():
            while self.steps == start or (self.steps - start < count and not stop()):
                self._step()
        return self._hand_out()

    def leftovers(self) -> Transitions | None:
        """What `collect` had gathered when an error ended it."""
        return self._hand_out() if self._collected else None

    def _hand_out(self) -> Transitions:
        collected = self._collected
        self._collected = []
        return Transitions.join(collected)

    def _reset(self) -> None:
        observed = self._stepper.reset(int(self._generator.integers(2**31)))
        self.statistics.start()
        self._first = ~self._no_rows
        self._decision = None
        self._situation = Situation(observed, self._actor.flat_state(None, self.count))

    def _step(self) -> None:
        situation = self._situation
        assert situation is not None
        self._situation = None  # It stays so if the env raises, and new episodes start.
        actions, next_states, random = self._decide(situation)
        step = self._stepper.step(actions)
        self.statistics.add(step)
        now = self._stepper.observe_next(step)
        self.statistics.after_resets(self._stepper.waiting)

        transitions = Transitions(
            self._env_ids,
            self._first,
            *situation.observed,
            situation.state,
            actions,
            step.rewards.astype(np.float32),
            step.terminated,
            *step.reached,
            next_states,
            random,
        )
        first = self._no_rows
        if step.skipped is not None:  # These rows stay where they were.
            transitions = transitions.take(~step.skipped)
            first = self._first & step.skipped
            next_states = _where(step.skipped, situation.state, next_states)
        if step.ended is not None:
            first = first | step.ended
            next_states = next_states and _where(step.ended, self._actor.flat_state(None, 1), next_states)
        self._collected.append(transitions)
        self.steps += len(transitions.env_ids)
        self._first = first
        self._situation = Situation(now, next_states)

    def _decide(self, situation: Situation) -> _Decision:
        """One call of the actor for all rows, so that its batch always has the same size.

        A player who is waiting for the others keeps the last decision, whose transition is still to be completed.
        """
        actions, next_states = self._actor.select_actions(situation, self._generator, self.steps)
        random = situation.random
        waiting = self._stepper.waiting
        if self._stepper.takes_turns and waiting is not None and self._decision is not None:
            last_actions, last_states, last_random = self._decision
            actions, *next_states = _where(waiting, [last_actions, *last_states], [actions, *next_states])
            if random is not None or last_random is not None:
                random = np.where(waiting, self._or_no_rows(last_random), self._or_no_rows(random))
        self._decision = actions, next_states, random
        return self._decision

    def _or_no_rows(self, rows: np.ndarray | None) -> np.ndarray:
        return self._no_rows if rows is None else rows

    def break_off(self) -> None:
        """Starts new episodes at the next step."""
        self._situation = None

    def leave(self) -> None:
        """Lets other code have the env, and watches whether that steps or resets it."""
        if self._watcher is None and self._situation is not None:
            self._state_when_left = self._env_state()
            self._watcher = EnvWatcher(self.env)

    def take_back(self) -> bool:
        """Ends `leave`. If the env has been stepped or reset, its episodes are broken off, and this returns True."""
        watcher = self._watcher
        if watcher is None:
            return False
        self._watcher = None
        watcher.stop()
        if watcher.used:
            self.break_off()
        return watcher.used

    def _env_state(self) -> _EnvState:
        generator = self._stepper.generator_state() if isinstance(self._stepper, ResumableStepper) else None
        return _EnvState(generator, self._wrappers.state())

    def snapshot(self) -> Snapshot:
        """What `resume` needs to go on in mid-episode, or the reason why it cannot."""
        state = self._env_state() if self._watcher is None else self._state_when_left
        snapshot = self._place_in_episode(state.generator)
        if state.wrappers is not None:
            snapshot["wrappers"] = state.wrappers
        return snapshot

    def _place_in_episode(self, generator_state: Any) -> Snapshot:
        if not isinstance(self._stepper, ResumableStepper):
            return {"lost": "the episodes of a vector env cannot be played again"}
        episode = self._stepper.episode(generator_state)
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
            self._wrappers.write(wrappers["statistics_at_reset"])
        if (failure := self._play_again(snapshot)) is not None:
            if wrappers is not None:
                self._wrappers.write(wrappers["statistics"])
            warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {failure}.", stacklevel=2)
        elif differences := self._wrappers.differences(wrappers):
            warnings.warn(
                f"The agent is restored exactly, but the env's wrappers are not: {', '.join(differences)} held other "
                "values when it was saved. If they affect observations or rewards, save and restore them yourself.",
                stacklevel=2,
            )

    def _play_again(self, position: _format.Position) -> str | None:
        """Leads the env to a saved position. Returns None, or the reason why that has failed."""
        if "lost" in position:
            return position["lost"]
        if not isinstance(self._stepper, ResumableStepper):
            return "it was saved with a single env, and this is a vector env"
        observed, total = self._stepper.play_again(position["episode"]) or (None, 0.0)
        if observed is None or not same_leaves([leaf[0] for leaf in observed.leaves], position["observation"]):
            return "the env went another way when its episode was played again from its generator"
        if not np.isclose(total, position["return_so_far"], equal_nan=True):
            return (
                "the env paid other rewards when its episode was played again, so it keeps something between episodes"
            )
        length = len(position["episode"]["actions"])
        self._first = np.array([length == 0])
        self.statistics.start(position["return_so_far"], length)
        self._situation = Situation(observed, position["state"], position["chosen"])
        return None


def _where(rows: np.ndarray, these: list[np.ndarray], others: list[np.ndarray]) -> list[np.ndarray]:
    """Arrays that have the values of `these` in some rows, and those of `others` in the rest."""
    return [np.where(rows.reshape(-1, *[1] * (other.ndim - 1)), this, other) for this, other in zip(these, others)]
