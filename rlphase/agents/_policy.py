"""From observations to actions: preprocessing, state and exploration around an agent's networks."""

from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Metrics, fold_time, unfold_time
from rlphase.experience._normalizer import Normalizer
from rlphase.experience._transitions import Sight, stack_sights
from rlphase.networks._audit import ROWS
from rlphase.phase import EVAL, PhaseContext
from rlphase.spaces import Actions, Leaves, Observations


class Chooser(Protocol):
    """What differs between agents in how they act."""

    config: Any
    _compiler: Compiler
    _phases: dict[str, PhaseContext]

    def _initial_state(self, batch_size: Any) -> Any: ...

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]: ...

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        """Actions and the next state. With `noise` None, the actions are greedy."""

    def _noise(self, generator: np.random.Generator, rows: int) -> np.ndarray | None: ...

    def _random_share(self) -> float:
        """The probability that an exploring action is drawn uniformly."""


class Policy:
    """Acts for an agent. Its state is the networks' state, paired with the earlier frames if they are stacked.

    On the host, a state is a flat list of `[B, ...]` arrays, with the networks' part first.
    """

    def __init__(self, chooser: Chooser, observation_space: Any, action_space: Any, frame_stack: int = 1) -> None:
        self._chooser, self._compiler, self.frame_stack = chooser, chooser._compiler, frame_stack
        self.observations, self.actions = Observations(observation_space), Actions(action_space)
        self.normalizer = Normalizer(self.observations, chooser.config.normalize_observations)
        self.masked = self.observations.has_mask
        self._initial: tuple[Any, list[np.ndarray]] | None = None

    def features(self, leaves: Leaves) -> Any:
        """What the networks see of `[B, ...]` leaves, or of `[B, frames, ...]` if frames are stacked."""
        if self.frame_stack == 1:
            return self.observations.nest(self.observations.features(leaves, self.normalizer.scale))
        stacks = []
        for frames in self.observations.features(fold_time(leaves), self.normalizer.scale):
            frames = tf.unstack(tf.reshape(frames, [-1, self.frame_stack, *frames.shape[1:]]), axis=1)
            stacks.append(tf.stack(frames, axis=-1) if frames[0].shape.rank == 3 else tf.concat(frames, axis=-1))
        return self.observations.nest(stacks)

    def features_over_time(self, leaves: Leaves, like: tf.Tensor) -> Any:
        return unfold_time(self.features(fold_time(leaves)), like)

    def example(self) -> Any:
        """Features to build and audit networks on."""
        leaves = self.observations.sample(np.random.default_rng(0), ROWS * self.frame_stack)
        if self.frame_stack > 1:
            leaves = [leaf.reshape(ROWS, self.frame_stack, *leaf.shape[1:]) for leaf in leaves]
        return self.features([tf.constant(leaf) for leaf in leaves])

    def initial_state(self, batch_size: Any) -> Any:
        state = self._chooser._initial_state(batch_size)
        if self.frame_stack == 1:
            return state
        shapes = [((batch_size, self.frame_stack - 1, *leaf.shape), leaf.dtype) for leaf in self.observations.leaves]
        return state, tuple(tf.zeros(*shape) for shape in shapes)

    def _start(self) -> tuple[Any, list[np.ndarray]]:
        if self._initial is None:
            state = self.initial_state(1)
            self._initial = state, [np.array(leaf) for leaf in tf.nest.flatten(state)]
        return self._initial

    def flat_state(self, state: Any, rows: int) -> list[np.ndarray]:
        """A user's state, checked; or the initial one for None."""
        initial = self._start()[1]
        if state is None:
            return [np.repeat(leaf, rows, axis=0) for leaf in initial]
        leaves, shapes = tf.nest.flatten(state), [(rows, *leaf.shape[1:]) for leaf in initial]
        if [np.shape(leaf) for leaf in leaves] != shapes:
            raise ValueError(
                f"The state has shapes {[np.shape(leaf) for leaf in leaves]}, but this agent's has {shapes}. "
                "Pass the state that the previous call returned, or None at the start of an episode."
            )
        return [np.asarray(leaf, like.dtype) for leaf, like in zip(leaves, initial)]

    def nested_state(self, leaves: Leaves) -> Any:
        return tf.nest.pack_sequence_as(self._start()[0], leaves) if len(leaves) else self._start()[0]

    def _through(self, forward: Any, leaves: Leaves, state: Any) -> tuple[Any, Any]:
        """Calls `forward(features, network state)`, and keeps the stack of frames around it."""
        if self.frame_stack == 1:
            return forward(self.features(leaves), state)
        state, earlier = state
        stacks = [tf.concat([frames, leaf[:, None]], axis=1) for frames, leaf in zip(earlier, leaves)]
        outputs, state = forward(self.features(stacks), state)
        return outputs, (state, tuple(stack[:, 1:] for stack in stacks))

    def choose(
        self, leaves: Leaves, state: Any, mask: Any, noise: Any = None, phase: PhaseContext = EVAL
    ) -> tuple[tf.Tensor, Any]:
        return self._through(
            lambda features, own: self._chooser._choose(features, own, mask, noise, phase), leaves, state
        )

    def program(self, sight: Sight, state: Leaves, noise: Any, phase: PhaseContext) -> tuple[Metrics, list[tf.Tensor]]:
        """Gives a plan: the actions, followed by the flat next state."""
        actions, state = self.choose(sight.leaves, self.nested_state(state), sight.mask, noise, phase)
        return {}, [actions, *tf.nest.flatten(state)]

    def arguments(self, sights: list[Sight], state: Leaves, generator: np.random.Generator | None) -> tuple:
        """The arguments of `program`: to explore with `generator`, or without one to act greedily in EVAL."""
        if generator is None:
            return stack_sights(sights), state, None, EVAL
        return stack_sights(sights), state, self._chooser._noise(generator, len(sights)), self._chooser._phases["act"]

    def act(
        self,
        sights: list[Sight],
        state: list[np.ndarray],
        generator: np.random.Generator | None,
        plan: list[np.ndarray] | None = None,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        share = 0.0 if generator is None else self._chooser._random_share()
        draws = generator.random(len(sights)).tolist() if generator is not None and share else ()
        random = [row for row, draw in enumerate(draws) if draw < share]
        if plan is None and len(random) == len(sights) and not state:
            plan = [np.empty((len(sights), *self.actions.shape), self.actions.dtype)]
        elif plan is None:
            plan = self._compiler.run(self.program, *self.arguments(sights, state, generator))[1]
        actions, *next_state = plan
        for row in random:
            assert generator is not None
            actions[row] = self.actions.random(generator, sights[row].mask)
        return actions, next_state

    def predict(self, leaves: Leaves, state: Leaves, phase: PhaseContext) -> tuple[dict[str, np.ndarray], Any]:
        # Eager, since a user's batches come in any size, and each would need a trace of its own.
        tensors, state = tf.nest.map_structure(tf.constant, (leaves, state))
        results = self._through(
            lambda features, own: self._chooser._predict(features, own, phase), tensors, self.nested_state(state)
        )
        return tf.nest.map_structure(np.array, results)
