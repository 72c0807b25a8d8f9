"""The contract between what is minimised and what minimises it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from rlphase._checks import check_number
from rlphase.phase import PhaseContext

Forward: TypeAlias = Callable[[Any, PhaseContext], Any]
"""`forward(batch, phase)` runs a network on a batch."""


class Objective:
    """A loss that may also have a reference and a KL. Objectives add and scale: `a + 0.5 * b`.

    Override `loss`, and if needed `reference` and `kl`.
    """

    def loss(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        """The losses `[B]` or a scalar; or a pair of that and a dict of further outputs, for `update.outputs`."""
        if type(self).__call__ is not Objective.__call__:  # A subclass that is written as a plain callable.
            return self(batch, phase)
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, batch, phase, reference).")

    def reference(self, batch: Any, phase: PhaseContext) -> Any:
        """A nest of `[B, ...]` tensors that stay fixed through an update, such as targets or the old policy.

        It is computed once, before the update, in a probe of the update's phase. No gradient flows into it.
        """
        return ()

    def kl(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        """The KL divergence `[B]` from the policy in `reference` to the present one."""
        raise NotImplementedError(f"{type(self).__name__} has no KL.")

    def _has_kl(self) -> bool:
        return type(self).kl is not Objective.kl

    def __call__(self, batch: Any, phase: PhaseContext) -> tf.Tensor:
        return self.loss(batch, phase, fixed_reference(self, batch, phase))

    def __add__(self, other: "Objective | Forward") -> "Objective":
        return _Sum([*_terms(self), *_terms(as_objective(other))])

    def __radd__(self, other: "Forward | int") -> "Objective":
        return self if other == 0 else as_objective(other) + self  # `sum` starts from 0.

    def __mul__(self, weight: float) -> "Objective":
        if not tf.is_tensor(weight):
            check_number("An objective's weight", weight)
        return _Sum([(weight * own, term) for own, term in _terms(self)])

    __rmul__ = __mul__

    def __neg__(self) -> "Objective":
        return -1.0 * self

    def __sub__(self, other: "Objective | Forward") -> "Objective":
        return self + -as_objective(other)


class OnOutputs(Objective):
    """An objective on the outputs of `forward`. Terms of a sum that share their `forward` share its pass."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        raise NotImplementedError

    def loss(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        return self._loss_of(self._forward(batch, phase), batch, reference)


class _Plain(OnOutputs):
    """A function `loss(batch, phase)` as an objective."""

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        losses, further = split_outputs(outputs)
        return (losses, further) if further else losses


class _Sum(Objective):
    def __init__(self, terms: list[tuple[float, Objective]]) -> None:
        self.terms = terms

    def reference(self, batch: Any, phase: PhaseContext) -> Any:
        return tuple(term.reference(batch, phase) for _, term in self.terms)

    def loss(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        passes: dict[Forward, Any] = {}
        further: dict[str, Any] = {}
        total = 0.0
        for (weight, term), own in zip(self.terms, reference):
            if isinstance(term, OnOutputs) and type(term).loss is OnOutputs.loss:
                if term._forward not in passes:
                    passes[term._forward] = term._forward(batch, phase)
                result = term._loss_of(passes[term._forward], batch, own)
            else:
                result = term.loss(batch, phase, own)
            losses, outputs = split_outputs(result)
            further |= outputs
            # One number per example, so that `[B]` and `[B, 1]` cannot broadcast.
            total += weight * tf.reduce_mean(losses, axis=list(range(1, losses.shape.rank)))
        return (total, further) if further else total

    def kl(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        """The KL of the first term that has one. Weights scale losses, not distances."""
        for (_, term), own in zip(self.terms, reference):
            if term._has_kl():
                return term.kl(batch, phase, own)
        return super().kl(batch, phase, reference)

    def _has_kl(self) -> bool:
        return any(term._has_kl() for _, term in self.terms)


def _terms(objective: Objective) -> list[tuple[float, Objective]]:
    return objective.terms if isinstance(objective, _Sum) else [(1.0, objective)]


def as_objective(objective: Any) -> Objective:
    if isinstance(objective, Objective):
        return objective
    if not callable(objective):
        raise TypeError(
            f"The objective must be a function objective(batch, phase), got {objective!r}. "
            "Pass what computes the loss, not its value."
        )
    return _Plain(objective)


def split_outputs(result: Any) -> tuple[tf.Tensor, dict[str, Any]]:
    """Splits what a loss function returned into its losses and its further outputs, which may be none."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return tf.convert_to_tensor(result[0]), dict(result[1])
    return tf.convert_to_tensor(result), {}


def fixed_reference(objective: Objective, batch: Any, phase: PhaseContext) -> Any:
    """An objective's reference, from a pass that leaves no trace and takes no gradient."""
    return tf.nest.map_structure(tf.stop_gradient, objective.reference(batch, phase.probe()))


def check_same_shape(**tensors: tf.Tensor) -> None:
    shapes = [tf.TensorShape(tensor.shape) for tensor in tensors.values()]
    if not all(shape.is_compatible_with(shapes[0]) for shape in shapes):
        found = " and ".join(f"{name} {list(shape)}" for name, shape in zip(tensors, shapes))
        raise ValueError(f"The shapes of {found} differ, and would broadcast. Make them the same.")
