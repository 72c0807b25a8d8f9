"""What an update sees."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from rlphase._compiled import map_tensors
from rlphase._types import Array, Nest
from rlphase.inputs._preprocessor import Spec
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
    """What a buffer draws. Every array has one row for each example, which is a step or a sequence of steps."""

    observations: Leaves
    actions: Array
    rewards: Array
    discounts: Array
    next_observations: Leaves
    masks: Array | None = None
    next_masks: Array | None = None
    weights: Array | None = None
    noise: Array | None = None
    time: Nest = None
    """What a subclass of `Minibatch` needs to follow the steps through time."""


@dataclasses.dataclass(frozen=True, eq=False)
class Minibatch:
    """B transitions, as tensors `[B, ...]`. The target of a value is `rewards + discounts * next value`.

    It runs networks on them, and so hides stacked frames, normalisation, sequences and burn-in. It is a nest, so
    an optimizer can draw from it: compute the loss from the batch that the optimizer passes, and attach what
    stays fixed with `with_values`.
    """

    _spec: Spec
    _arrays: Arrays
    _values: dict[str, Nest] = dataclasses.field(default_factory=dict)
    _on_errors: Callable[[tf.Tensor], None] | None = None
    offline: bool = dataclasses.field(default=False, kw_only=True)
    """Whether it comes from `train_offline`, where no new step will ever correct a value."""

    def __tf_flatten__(self) -> tuple[Any, Any]:
        return (self._spec, self._on_errors, self.offline), (self._arrays, self._values)

    @classmethod
    def __tf_unflatten__(cls, fixed: Any, tensors: Any) -> Self:
        (spec, on_errors, offline), (arrays, values) = fixed, tensors
        return cls(spec, arrays, values, on_errors, offline=offline)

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
        """Choices count from 0, and bounded amounts run from -1 to 1."""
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
    def masks(self) -> tf.Tensor | None:
        """The legal actions, or None if the env gives no masks."""
        return self._by_step(self._arrays.masks)

    @property
    def next_masks(self) -> tf.Tensor | None:
        """The legal actions in the next observations, or None."""
        return self._by_step(self._arrays.next_masks)

    @property
    def noise(self) -> tf.Tensor:
        """Standard normal draws of the buffer's `noise_shape`, from the agent's generator."""
        return self._by_step(self._arrays.noise)

    @property
    def prioritized(self) -> bool:
        """Whether the buffer waits for `prioritize`."""
        return self._on_errors is not None

    def __getitem__(self, name: str) -> Nest:
        """What `with_values` attached."""
        return self._by_step(self._values[name])

    def with_values(self, **values: Nest) -> Self:
        """The same batch with more `[B, ...]` tensors, such as targets. No gradient flows into them."""
        fixed = map_tensors(tf.stop_gradient, self._by_example(values))
        return dataclasses.replace(self, _values=self._values | fixed)

    def forward(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest:
        """The network's float32 outputs for the observations; for a critic, together with `actions` `[B, F]`."""
        return _as_float(self._forward(network, actions, phase))

    def forward_next(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest:
        """`forward` for the next observations."""
        return _as_float(self._forward_next(network, actions, phase))

    def weighted(self, losses: tf.Tensor) -> tf.Tensor:
        """The losses `[B]` to minimise: with the importance weights of priorities, and none for padding."""
        losses = self._mean_by_example(self._checked("loss", losses))
        return losses if self._arrays.weights is None else self._arrays.weights * losses

    def prioritize(self, errors: tf.Tensor) -> None:
        """Gives a prioritised buffer the size `[B]` of each transition's error."""
        if self._on_errors is not None:
            self._on_errors(self._error_by_example(tf.abs(self._checked("error", errors))))

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of `[B]` values, less padding, for a metric."""
        return tf.reduce_mean(values)

    def with_next(self) -> "Minibatch":
        """A batch whose `forward` runs on the observations and then the next ones, `[2 * B, ...]`, in one pass."""
        both = [tf.concat(halves, axis=0) for halves in zip(self._leaves(), self._next_leaves())]
        return Minibatch(self._spec, self._arrays._replace(observations=both))

    def as_tuple(self) -> Batch:
        """The fields as a `rlphase.Batch`."""
        return Batch(
            self.observations, self.actions, self.rewards, self.discounts, self.next_observations, self.next_masks
        )

    def _checked(self, name: str, values: tf.Tensor) -> tf.Tensor:
        if values.shape != self.rewards.shape:
            raise ValueError(f"There must be one {name} for each transition, {self.rewards.shape}; got {values.shape}.")
        return values

    # Here an example is one step. Subclasses for sequences override what follows.

    def _by_step(self, nest: Nest) -> Nest:
        return nest

    def _by_example(self, nest: Nest) -> Nest:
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
        return self._step(network, self._leaves(), actions, [], phase)

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        return self._step(network, self._next_leaves(), actions, [], phase)

    def _step(
        self, network: Network, leaves: Leaves, actions: tf.Tensor | None, states: Leaves, phase: PhaseContext
    ) -> Nest:
        inputs = self._spec.preprocessor.inputs(network, leaves, actions)
        return network(inputs, self._spec.state_of(network, states), phase=phase)[0]


def _as_float(outputs: Nest) -> Nest:
    return map_tensors(lambda x: tf.cast(x, tf.float32), outputs)
