"""Runs a policy on the host's arrays."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import Compiler
from rlphase._types import Nest
from rlphase.acting._policies import Inputs, Policy
from rlphase.acting._runtime import Arguments, Runtime
from rlphase.envs._batched import Observed
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks._hidden import constant_weights
from rlphase.phase import EVAL, PhaseContext
from rlphase.spaces import Leaves


@dataclasses.dataclass
class Situation:
    """What actions are needed for.

    Attributes:
        state: the actor's, as flat `[N, ...]` arrays.
        chosen: the policy's actions and next state, if a checkpoint of format 1 or 2 holds them.
        random: once actions are selected, the rows whose action was drawn at random, or None.
    """

    observed: Observed
    state: list[np.ndarray]
    chosen: list[np.ndarray] | None = None
    random: np.ndarray | None = None


class Actor:
    """Selects actions with a policy, and hides how that runs.

    Its state is the policy's, paired with the earlier frames if they are stacked. On the host it is a flat list.
    """

    def __init__(self, policy: Policy, preprocessor: Preprocessor, compiler: Compiler, act_with: str = "auto") -> None:
        self.preprocessor = preprocessor
        self.device = compiler.device
        self._compiler = compiler
        self._act_with = act_with
        self._predicted: Nest = None
        """The nest of the results of `predict`, which a compiled call gives as a flat list."""
        self.policy = policy

    @property
    def policy(self) -> Policy:
        """Chooses the actions. One that is assigned acts from the next step on."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = policy
        # The compiler keeps a trace for each function object, so each policy gets objects of its own.
        self.runtime = Runtime(functools.partial(self.program), self.variables, self._compiler, self._act_with)
        self._predict_program = functools.partial(self._predict)
        self._nested_start = self.initial_state(1)
        self._start = [np.asarray(leaf) for leaf in tf.nest.flatten(self._nested_start)]

    def deployed(self) -> "Actor":
        """An actor that acts as this one does, without the state that only learning needs."""
        return Actor(self.policy.deployed(), self.preprocessor, self._compiler, self._act_with)

    def select_actions(
        self, situation: Situation, generator: np.random.Generator | None = None, steps: int = 0
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Actions in the agent's form, and the next state. With a generator it explores, as it does after `steps`."""
        codec = self.preprocessor.actions
        masks = situation.observed.masks
        chosen = situation.chosen
        rows = len(situation.observed.leaves[0])
        random = None
        count = 0
        if generator is not None and (share := self._policy.random_share(steps)):
            random = generator.random(rows) < share
            count = len(random.nonzero()[0])
        if chosen is None and count == rows and not situation.state:  # Nothing of the policy's would be used.
            chosen = [np.empty((rows, *codec.shape), codec.dtype)]
        elif chosen is None:
            chosen = self.runtime.run(self.arguments(situation, generator, steps))
        actions, *state = chosen
        situation.random = random
        if generator is not None and count:
            actions[random] = codec.sample(generator, count, None if masks is None else masks[random])
        return actions, state

    def arguments(self, situation: Situation, generator: np.random.Generator | None, steps: int) -> Arguments:
        """Those of `program`."""
        leaves, masks = situation.observed
        if generator is None:
            return Arguments(leaves, situation.state, masks, None, EVAL)
        noise = self.policy.noise(generator, len(leaves[0]), steps)
        return Arguments(leaves, situation.state, masks, noise, self.policy.phase)

    def why_tensorflow(self, situation: Situation | None = None, *, explore: bool) -> str | None:
        """Why the policy runs in TensorFlow, or None if it runs in NumPy. The default situation is one env's."""
        if situation is None:
            leaves = [frame[None] for frame in self.preprocessor.padding]
            masks = np.ones((1, self.preprocessor.actions.mask_size), bool) if self.preprocessor.masked else None
            situation = Situation(Observed(leaves, masks), self.flat_state(None, 1))
        return self.runtime.why_tensorflow(self.arguments(situation, np.random.default_rng(0) if explore else None, 0))

    def program(
        self, leaves: Leaves, state: Leaves, masks: tf.Tensor | None, noise: tf.Tensor | None, phase: PhaseContext
    ) -> list[tf.Tensor]:
        """The actions, followed by the flat next state."""
        actions, state = self.choose(leaves, self.nested_state(state), masks, noise, phase)
        return [actions, *tf.nest.flatten(state)]

    def choose(
        self,
        leaves: Leaves,
        state: Nest,
        masks: tf.Tensor | None,
        noise: tf.Tensor | None = None,
        phase: PhaseContext = EVAL,
    ) -> tuple[tf.Tensor, Nest]:
        """In tensors: actions in the agent's form, and the next state."""
        _, outputs, state = self._run(leaves, state, phase, everything=False)
        return self.policy.choose(outputs[0], masks, noise), state

    def _run(self, leaves: Leaves, state: Nest, phase: PhaseContext, *, everything: bool) -> tuple[Inputs, Nest, Nest]:
        stacked = self.preprocessor.frame_stack > 1
        if stacked:
            state, earlier = state
            leaves = [tf.concat([frames, leaf[:, None]], axis=1) for frames, leaf in zip(earlier, leaves)]
        inputs = functools.partial(_inputs, self.preprocessor, leaves)
        outputs, state = self.policy.run(inputs, state, phase, everything=everything)
        return inputs, outputs, (state, tuple(stack[:, 1:] for stack in leaves)) if stacked else state

    def predict(self, observed: Observed, state: Leaves, phase: PhaseContext) -> tuple[dict[str, Nest], Nest]:
        """The policy's outputs by name, with the greedy actions as the env takes them, and the next state."""
        results = self._compiler.run_on_any_batch(self._predict_program, observed.leaves, state, observed.masks, phase)
        actions, named, state = tf.nest.pack_sequence_as(self._predicted, results)
        return {"actions": self.preprocessor.actions.to_env(actions), **named}, state

    def _predict(self, leaves: Leaves, state: Leaves, masks: tf.Tensor | None, phase: PhaseContext) -> list[tf.Tensor]:
        inputs, outputs, state = self._run(leaves, self.nested_state(state), phase, everything=True)
        results = (
            self.policy.choose(outputs[0], masks, None),
            self.policy.describe(outputs, masks, inputs, phase),
            state,
        )
        self._predicted = tf.nest.map_structure(lambda _: None, results)
        return tf.nest.flatten(results)

    def initial_state(self, batch_size: int | tf.Tensor) -> Nest:
        """In tensors, and nested."""
        state = self.policy.initial_state(batch_size)
        earlier = self.preprocessor.frame_stack - 1
        if not earlier:
            return state
        shapes = [(frame, [batch_size, earlier, *frame.shape]) for frame in self.preprocessor.padding]
        return state, tuple(tf.broadcast_to(frame, shape) for frame, shape in shapes)

    def flat_state(self, state: Nest, rows: int) -> list[np.ndarray]:
        """A checked copy of a user's state; or the initial one for None."""
        if state is None:
            return [np.repeat(leaf, rows, axis=0) for leaf in self._start]
        leaves = tf.nest.flatten(state)
        shapes = [(rows, *leaf.shape[1:]) for leaf in self._start]
        if [np.shape(leaf) for leaf in leaves] != shapes:
            raise ValueError(
                f"The state has shapes {[np.shape(leaf) for leaf in leaves]}, but this agent's has {shapes}. "
                "Pass the state that the previous call returned, or None at the start of an episode."
            )
        return [np.array(leaf, like.dtype) for leaf, like in zip(leaves, self._start)]

    def nested_state(self, leaves: Leaves) -> Nest:
        """A flat state in the nest that `act` gives."""
        return tf.nest.pack_sequence_as(self._nested_start, leaves) if len(leaves) else self._nested_start

    @property
    def variables(self) -> list[tf.Variable]:
        """All that acting reads: the weights and seeds of the acting networks, and the normaliser."""
        networks = self.policy.acting_networks
        return [
            *(
                variable
                for net in networks
                for variable in (*map(_keras_compat.raw, net.weights), *_keras_compat.seeds(net))
            ),
            *(_keras_compat.raw(weight) for net in networks for weight in constant_weights(net)),
            *self.preprocessor.normalizer.variables,
        ]

    def _weights(self) -> list[tf.Variable]:
        weights = [_keras_compat.raw(weight) for network in self.policy.acting_networks for weight in network.weights]
        return [*weights, *self.preprocessor.normalizer.variables]

    def get_weights(self) -> list[np.ndarray]:
        """What another actor of the same build needs to act as this one does."""
        return [np.asarray(variable.numpy()) for variable in self._weights()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Takes over what another actor's `get_weights` gave."""
        self.runtime.weights.forget()
        for variable, value in zip(self._weights(), weights, strict=True):
            variable.assign(np.array(value), read_value=False)


def _inputs(preprocessor: Preprocessor, leaves: Leaves, network: Nest, actions: tf.Tensor | None = None) -> Nest:
    return preprocessor.inputs(network, leaves, actions)
