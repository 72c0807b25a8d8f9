"""The state of a Keras optimizer, where its own `variables` leaves some out or changes their order."""

from typing import Any

import tensorflow as tf

from rlphase import _keras_compat


def wrapped_by(optimizer: Any) -> Any:
    """The optimizer inside one of Addons' wrappers, such as Lookahead; or else None."""
    inner = vars(optimizer).get("_optimizer")
    return inner if isinstance(inner, _keras_compat.OPTIMIZER_TYPES) else None


def keras_slots(optimizer: Any) -> list[tf.Variable]:
    """All its slots and counters, in an order that is the same in every version of Keras."""
    slots = _keras_compat.optimizer_variables(optimizer)
    if (inner := wrapped_by(optimizer)) is not None:
        # At each step, the wrapper replaces the inner count with its own.
        return [*slots, *(slot for slot in keras_slots(inner) if not slot.name.endswith("iter:0"))]
    if hasattr(optimizer, "_u_product"):  # Nadam's is listed first, last or not at all.
        product = _keras_compat.raw(optimizer._u_product)
        return [*(slot for slot in slots if slot is not product), product]
    return slots
