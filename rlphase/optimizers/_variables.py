"""Lists of variables and tensors, as optimizers read, write and compute with them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase._compiled import fused
from rlphase.networks._network import networks_holding

Tensors: TypeAlias = list[tf.Tensor]


class Served:
    """The variables that an optimizer serves, and what else a forward pass through their networks changes.

    Each list holds the one after it:  `touched` > `all` > `trainable`.

    Attributes:
        given: the variables as the user listed them, which may be Keras' wrappers.
        all: the TensorFlow variables behind those. Each gets a delta.
        trainable: those of `all` that the step moves. A pass may write the others, such as BatchNorm's statistics.
        touched: `all`, with the other weights and the seeds of their networks. A skipped step puts these back.
        seeds: the variables that the networks' layers draw their noise from.
        statistics: the small floating-point variables of `all` that are not trainable.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        self.given = list(variables)
        self.all = raw_variables("variables", self.given)
        if len(set(map(id, self.all))) < len(self.all):
            raise ValueError("A variable is listed twice, and would move twice. Pass each one once.")
        networks = networks_holding(self.all)
        self._networks = weakref.WeakSet(networks)
        self._flags = self._trainable_flags()
        self.is_trainable = [flag and raw.dtype.is_floating for flag, raw in zip(self._flags, self.all)]
        self.trainable = self.only_trainable(self.all)
        self.seeds = _distinct([seed for network in networks for seed in _keras_compat.seeds(network)])
        weights = [_keras_compat.raw(weight) for network in networks for weight in network.weights]
        self.touched = _distinct([*self.all, *weights, *self.seeds])
        self.statistics = [
            raw
            for raw, trainable in zip(self.all, self.is_trainable)
            if raw.dtype.is_floating and not trainable and _is_small(raw)  # A large one is a frozen kernel.
        ]

    def _trainable_flags(self) -> list[bool]:
        # Keras 2 marks a frozen layer, but not its variables.
        frozen = {
            id(_keras_compat.raw(weight)) for network in self._networks for weight in network.non_trainable_weights
        }
        return [bool(given.trainable) and id(raw) not in frozen for given, raw in zip(self.given, self.all)]

    def only_trainable(self, entries: Sequence[Any]) -> list[Any]:
        """Of one entry for each of `all`, those for the trainable variables."""
        return [entry for entry, trainable in zip(entries, self.is_trainable) if trainable]

    def newly_frozen_or_thawed(self) -> list[str]:
        """The names of the variables whose `trainable` has changed since the last look."""
        before = self._flags
        self._flags = self._trainable_flags()
        return [
            repr(_keras_compat.variable_name(v)) for v, old, new in zip(self.given, before, self._flags) if old != new
        ]

    def zero_step(self) -> Tensors:
        return [tf.zeros(variable.shape, variable.dtype) for variable in self.trainable]

    def check_counterpart(self, name: str, others: Sequence[Any]) -> None:
        """Refuses a list that cannot be matched, by position, with the served variables."""
        _check_matching(name, others, self.given)


def _check_matching(name: str, others: Sequence[Any], variables: Sequence[Any]) -> None:
    if len(others) != len(variables):
        raise ValueError(
            f"There are {len(variables)} variables but {len(others)} in {name}. They are matched by "
            "position, so pass the same list, such as `.weights`, of two built networks of one architecture."
        )
    for index, (other, variable) in enumerate(zip(others, variables)):
        if tuple(other.shape) != tuple(variable.shape):
            raise ValueError(
                f"Variable {index}, {_keras_compat.variable_name(variable)!r}, has shape {tuple(variable.shape)}, but "
                f"its counterpart in {name} has shape {tuple(other.shape)}. Use one architecture for both."
            )


def _distinct(variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def raw_variables(name: str, variables: Any) -> list[tf.Variable]:
    if not isinstance(variables, Sequence) or not all(isinstance(v, _keras_compat.VARIABLE_TYPES) for v in variables):
        raise TypeError(f"{name} must be a list of variables, such as `network.weights`; got {variables!r}.")
    if not variables:
        raise ValueError(f"{name} is empty. A network has weights only after it has been called once.")
    return [_keras_compat.raw(variable) for variable in variables]


def apply_deltas(variables: Sequence[Any], deltas: Sequence[Any]) -> None:
    """Adds each delta to the variable at its position. If any does not fit, nothing changes."""
    targets = raw_variables("variables", variables)
    tensors = [tf.convert_to_tensor(delta) for delta in deltas]
    _check_matching("deltas", tensors, variables)
    for variable, delta in zip(targets, tensors):
        if variable.dtype == tf.bool:
            variable.assign(tf.cast(variable, tf.int32) + tf.cast(delta, tf.int32) > 0)
        else:
            variable.assign_add(tf.cast(delta, variable.dtype))


def read(variables: Sequence[tf.Variable]) -> Tensors:
    return [variable.read_value() for variable in variables]


def write(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    with _keras_compat.lock:  # A probe in another thread would put back the values from before.
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)


def choose(condition: tf.Tensor, these: Sequence[tf.Tensor], those: Sequence[tf.Tensor]) -> Tensors:
    return [tf.where(condition, this, that) for this, that in zip(these, those, strict=True)]


def only_if(condition: Any, compute: Callable[[Tensors], Tensors], values: Tensors) -> Tensors:
    """`compute(values)` if the condition holds, else `values`. A loop, since XLA would copy them for a `tf.cond`."""
    if condition is True:
        return compute(values)
    return tf.while_loop(lambda due, _: due, lambda _, old: (False, compute(old)), (condition, values))[1]


def dense(gradients: Sequence[Any], variables: Sequence[tf.Variable]) -> Tensors:
    """A tape's gradients as plain tensors, with zeros for None."""
    return [tf.zeros_like(v) if g is None else tf.convert_to_tensor(g) for g, v in zip(gradients, variables)]


def added(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> Tensors:
    return [one + other for one, other in zip(first, second, strict=True)]


def subtracted(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> Tensors:
    return [one - other for one, other in zip(first, second, strict=True)]


def changes(after: Sequence[tf.Tensor], before: Sequence[tf.Tensor]) -> Tensors:
    """The deltas of any variables. That of a boolean is -1, 0 or 1."""

    def as_numbers(values: Sequence[tf.Tensor]) -> Tensors:
        return [tf.cast(value, tf.int32) if value.dtype == tf.bool else value for value in values]

    return subtracted(as_numbers(after), as_numbers(before))


def scaled(tensors: Sequence[tf.Tensor], factor: Any) -> Tensors:
    return [tensor * tf.cast(factor, tensor.dtype) for tensor in tensors]


# Packing many small tensors into one vector: an op on a bias costs more to start than to compute, and XLA wakes other
# threads once more than eight ops are ready. For a small network, that takes as long as the whole update.

_MOST_ENTRIES_TO_PACK = 2**14
"""Copying a larger tensor costs more than it saves. Adam's slots in checkpoints depend on this number."""


def to_vector(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    # Fused with its neighbours, a concatenation becomes masked loads, which can be a hundred times slower.
    return _tf_internals.stored(
        tf.concat([_tf_internals.stored(tf.reshape(tf.cast(x, dtype), [-1])) for x in tensors], axis=0)
    )


def from_vector(vector: tf.Tensor, like: Sequence[Any]) -> Tensors:
    pieces = tf.split(vector, [math.prod(entry.shape) for entry in like])
    return [tf.cast(tf.reshape(piece, entry.shape), entry.dtype) for piece, entry in zip(pieces, like)]


def _is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= _MOST_ENTRIES_TO_PACK


def pack(tensors: Sequence[tf.Tensor]) -> Tensors:
    """The large tensors, and then one vector of all the small ones; each as float32 at least."""
    if isinstance(tensors, Unpacked):
        return tensors.packed
    large = [x if x.dtype == tf.float64 else tf.cast(x, tf.float32) for x in tensors if not _is_small(x)]
    small = list(filter(_is_small, tensors))
    return [*large, to_vector(small)] if small else large


class Unpacked(list[tf.Tensor]):
    """The inverse of `pack`, in the shapes and dtypes of `like`. Packing it again is free."""

    def __init__(self, packed: Tensors, like: Sequence[Any]) -> None:
        self.packed = packed
        small = list(filter(_is_small, like))
        large = iter(packed)
        pieces = iter(from_vector(packed[-1], small) if small else ())
        super().__init__(next(pieces) if _is_small(entry) else tf.cast(next(large), entry.dtype) for entry in like)


def all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Whether no entry is NaN or infinite."""
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in pack(tensors)])


def norm(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The Euclidean norm of all entries together."""
    parts = pack(tensors)
    return fused(lambda: tf.sqrt(tf.add_n([tf.cast(tf.reduce_sum(tf.square(part)), tf.float32) for part in parts])))
