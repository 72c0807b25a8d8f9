"""The batch that `train_step` gets, and the arrays behind it."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import map_tensors
from rlphase._types import Array, Nest
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec
from rlphase.networks import Network
from rlphase.phase import PhaseContext
from rlphase.spaces import Leaves


class Batch(NamedTuple):
    """The transitions that one update learns from. The target is `rewards + discounts * next value`.

    Attributes:
        observations: `[B, ...]`, as the network sees them.
        actions: `[B]`, counted from 0.
        rewards: `[B]`, the discounted sum over up to `n_step` steps.
        discounts: `[B]`, the discount to the power of those steps; 0 if they end in a termination.
        next_observations: `[B, ...]`, after those steps.
        next_masks: `[B, A]`, the legal actions there; None if the env gives no masks.
    """

    observations: Any
    actions: Any
    rewards: Any
    discounts: Any
    next_observations: Any
    next_masks: Any


class Arrays(NamedTuple):
    """What a buffer draws. Every array has one row for each example, which is a step or a sequence of steps.

    Attributes:
        weights: the importance weights of priorities.
        noise: standard normal draws, if the replay has a `noise_shape`.
        first: for consecutive steps, true at each that does not continue the one before it.
        states: for networks with state, theirs before the observations.
        next_states: the same before the next observations.
        windows: for replayed sequences, how they lie in time.
    """

    observations: Leaves
    actions: Array
    rewards: Array
    discounts: Array
    terminated: Array
    next_observations: Leaves
    masks: Array | None = None
    next_masks: Array | None = None
    weights: Array | None = None
    noise: Array | None = None
    first: Array | None = None
    states: Leaves = ()
    next_states: Leaves = ()
    windows: Any = None

    @classmethod
    def of(cls, spec: Spec, steps: Transitions, discount: float | np.ndarray) -> "Arrays":
        """Single steps. An actor's state is that of its networks, followed by the earlier frames of a stack."""
        count = spec.state_leaves

        def stacked(leaves: Leaves, states: Leaves) -> Leaves:
            stacks = [np.concatenate([old, new[:, None]], axis=1) for old, new in zip(states[count:], leaves)]
            return stacks or leaves

        return cls(
            observations=stacked(steps.observations, steps.states),
            actions=steps.actions,
            rewards=np.asarray(steps.rewards, np.float32),
            discounts=np.asarray(discount, np.float32) * ~steps.terminated,
            terminated=steps.terminated,
            next_observations=stacked(steps.next_observations, steps.next_states),
            masks=steps.masks,
            next_masks=steps.next_masks,
            first=steps.first,
            states=steps.states[:count],
            next_states=steps.next_states[:count],
        )


@dataclasses.dataclass(eq=False)
class UpdateContext:
    """What a batch and the agent's clock know of the update that is running. Its counts are tensors.

    Attributes:
        seed: the agent's.
        steps: the agent's.
        updates: the agent's, before this one.
        calls: what `clock.every` counts: the earlier calls of `train_step`, or in a minibatch the earlier updates.
        errors: where the batch's errors go, or None if its buffer has no priorities.
        offline: whether the batch comes from a fixed data set.
    """

    seed: Any = 0
    steps: Any = 0
    updates: Any = 0
    calls: Any = 0
    errors: list[tf.Tensor] | None = None
    offline: bool = False

    @contextlib.contextmanager
    def in_minibatch(self, index: tf.Tensor) -> Iterator[None]:
        """For the length of a block, the update is that of one of a rollout's minibatches."""
        updates = self.updates
        calls = self.calls
        self.updates = self.calls = updates + tf.cast(index, tf.int64)
        try:
            yield
        finally:
            self.updates = updates
            self.calls = calls


@dataclasses.dataclass(frozen=True)
class Unpack:
    """Makes one kind of `Minibatch` of a sample's tensors. Equal ones share a trace, which closures would not."""

    kind: type["Minibatch"]
    spec: Spec

    def __call__(self, arrays: Arrays, context: UpdateContext) -> "Minibatch":
        return self.kind(self.spec, arrays, context)


@dataclasses.dataclass(frozen=True, eq=False)
class Minibatch:
    """B transitions, as tensors `[B, ...]`. The target of a value is `rewards + discounts * next value`.

    It runs networks on them, and so hides stacked frames, normalisation, sequences and burn-in. It is a nest, so
    an optimizer can draw from it: compute the loss from the batch that the optimizer passes, and attach what
    stays fixed with `with_values`.
    """

    _spec: Spec
    _arrays: Arrays
    _context: UpdateContext
    _values: dict[str, Nest] = dataclasses.field(default_factory=dict)

    def __tf_flatten__(self) -> tuple[Any, Any]:
        return (self._spec, self._context), (self._arrays, self._values)

    @classmethod
    def __tf_unflatten__(cls, fixed: Any, tensors: Any) -> Self:
        spec, context = fixed
        arrays, values = tensors
        return cls(spec, arrays, context, values)

    @property
    def observations(self) -> Nest:
        """As a network sees them."""
        return self._spec.preprocessor.features(self._leaves())

    @property
    def next_observations(self) -> Nest:
        """Those to bootstrap from, as a network sees them."""
        return self._spec.preprocessor.features(self._next_leaves())

    @property
    def actions(self) -> tf.Tensor:
        """Discrete actions count from 0, and bounded continuous ones run from -1 to 1."""
        return self._by_step(self._arrays.actions)

    @property
    def rewards(self) -> tf.Tensor:
        """The discounted sum over up to `n_step` steps."""
        return self._by_step(self._arrays.rewards)

    @property
    def discounts(self) -> tf.Tensor:
        """The discount to the power of those steps; 0 if they end in a termination."""
        return self._by_step(self._arrays.discounts)

    @property
    def terminated(self) -> tf.Tensor:
        """Whether those steps end in a termination. A time-out is none."""
        return self._by_step(self._arrays.terminated)

    @property
    def masks(self) -> tf.Tensor | None:
        """The legal actions, or None if the env gives no masks."""
        return self._by_step(self._arrays.masks)

    @property
    def next_masks(self) -> tf.Tensor | None:
        """The legal actions in the next observations, or None."""
        return self._by_step(self._arrays.next_masks)

    @property
    def noise(self) -> tf.Tensor:
        """Standard normal draws of the replay's `noise_shape`, from the agent's generator. `normal` needs no shape."""
        if self._arrays.noise is None:
            raise ValueError('This buffer has no noise_shape. Draw noise with batch.normal("a name", size).')
        return self._by_step(self._arrays.noise)

    def normal(self, name: str, *shape: int) -> tf.Tensor:
        """Standard normal noise `[B, *shape]`, which is new in each update, and within it the same for one name.

        It follows from the agent's seed and the number of the update, so a resumed run draws the same.
        """
        key = [tf.cast(self._context.seed, tf.int64) + (zlib.crc32(name.encode()) << 31), self._context.updates]
        uniform = _keras_compat.portable_uniform([self.rewards.shape[0], *shape], tf.stack(key))
        return tf.math.ndtri(uniform + 2**-24)  # Half the spacing of the uniform draws keeps them away from 0.

    @property
    def prioritized(self) -> bool:
        """Whether the buffer waits for `prioritize`."""
        return self._context.errors is not None

    @property
    def offline(self) -> bool:
        """Whether the batch comes from `train_offline`, where no new step will ever correct a value."""
        return self._context.offline

    def __getitem__(self, name: str) -> Nest:
        """What `with_values` attached."""
        return self._by_step(self._values[name])

    def with_values(self, **values: Nest) -> Self:
        """The same batch with more `[B, ...]` tensors, such as targets. No gradient flows into them."""
        fixed = map_tensors(tf.stop_gradient, self._by_example(values))
        return dataclasses.replace(self, _values=self._values | fixed)

    def forward(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest:
        """The network's float32 outputs for the observations.

        A critic also needs `actions`, in the form of `batch.actions`. It gets discrete ones as one-hot vectors.
        """
        return _as_float(self._forward(network, self._features_of(actions), phase))

    def forward_next(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest:
        """`forward` for the next observations."""
        return _as_float(self._forward_next(network, self._features_of(actions), phase))

    def weighted(self, losses: tf.Tensor, *, importance: bool = True) -> tf.Tensor:
        """The losses `[B]` to minimise: none for padding and, with `importance`, weighted to undo priorities."""
        losses = self._mean_by_example(self._checked("loss", losses))
        return losses if self._arrays.weights is None or not importance else self._arrays.weights * losses

    def prioritize(self, errors: tf.Tensor) -> None:
        """Gives a prioritised buffer the size `[B]` of each transition's error. Any other buffer ignores it."""
        if self._context.errors is not None:
            self._context.errors.append(self._error_by_example(tf.abs(self._checked("error", errors))))

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of `[B]` values, less padding, for a metric."""
        return tf.reduce_mean(values)

    def with_next(self) -> "Minibatch":
        """A batch whose `forward` runs on the observations and then the next ones, `[2 * B, ...]`, in one pass."""
        both = [tf.concat(halves, axis=0) for halves in zip(self._leaves(), self._next_leaves())]
        states = self._by_step((self._arrays.states, self._arrays.next_states))
        both_states = [tf.concat(halves, axis=0) for halves in zip(*states)]
        return Minibatch(self._spec, self._arrays._replace(observations=both, states=both_states), self._context)

    def as_tuple(self) -> Batch:
        """The fields as a `rlphase.Batch`."""
        return Batch(
            self.observations, self.actions, self.rewards, self.discounts, self.next_observations, self.next_masks
        )

    def _features_of(self, actions: tf.Tensor | None) -> tf.Tensor | None:
        return None if actions is None else self._spec.preprocessor.action_features(tf.convert_to_tensor(actions))

    def _checked(self, name: str, values: tf.Tensor) -> tf.Tensor:
        if values.shape != self.rewards.shape:
            raise ValueError(f"There must be one {name} for each transition, {self.rewards.shape}; got {values.shape}.")
        return values

    # Here an example is one step. Subclasses for sequences override what follows.

    def _by_step(self, nest: Nest) -> Nest:
        """From a row for each example to a row for each step."""
        return nest

    def _by_example(self, nest: Nest) -> Nest:
        """From a row for each step to a row for each example."""
        return nest

    def _mean_by_example(self, losses: tf.Tensor) -> tf.Tensor:
        return losses

    def _error_by_example(self, errors: tf.Tensor) -> tf.Tensor:
        return errors

    def _leaves(self) -> Leaves:
        return self._by_step(self._arrays.observations)

    def _next_leaves(self) -> Leaves:
        return self._by_step(self._arrays.next_observations)

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        return self._step(network, self._leaves(), actions, self._by_step(self._arrays.states), phase)

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        return self._step(network, self._next_leaves(), actions, self._by_step(self._arrays.next_states), phase)

    def _step(
        self, network: Network, leaves: Leaves, actions: tf.Tensor | None, states: Leaves, phase: PhaseContext
    ) -> Nest:
        inputs = self._spec.preprocessor.inputs(network, leaves, actions)
        return network(inputs, self._spec.state_of(network, states), phase=phase)[0]


def _as_float(outputs: Nest) -> Nest:
    return map_tensors(lambda x: tf.cast(x, tf.float32), outputs)
