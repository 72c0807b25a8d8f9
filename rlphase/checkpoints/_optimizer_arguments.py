"""The arguments that would make an optimizer again, with its settings as they are now."""

import inspect
from typing import Any

from rlphase import _keras_compat
from rlphase.optimizers._gradient import Gradient
from rlphase.optimizers._keras_slots import wrapped_by
from rlphase.optimizers._optimizer import Optimizer


def optimizer_arguments(optimizer: Any) -> dict[str, Any]:
    """For one of rlphase's own classes or a stock one of Keras'. It raises if they would not be the whole truth."""
    return _own_arguments(optimizer) if isinstance(optimizer, Optimizer) else _keras_arguments(optimizer)


def _own_arguments(optimizer: Any) -> dict[str, Any]:
    """A constructor takes the optimizers that it wraps first, and keeps each other argument as `_<name>`."""
    names = list(inspect.signature(type(optimizer)).parameters)
    inner = [optimizer._keras] if isinstance(optimizer, Gradient) else optimizer._inner()
    settings = {
        name: optimizer.learning_rate if name == "learning_rate" else getattr(optimizer, f"_{name}")
        for name in names[len(inner) :]
    }
    return dict(zip(names, inner)) | settings


def _keras_arguments(optimizer: Any) -> dict[str, Any]:
    attributes = vars(optimizer)
    excludes = any(value for name, value in attributes.items() if name.startswith("_exclude_from_weight_decay"))
    if excludes or attributes.get("gradient_transformers"):
        raise ValueError("Keras leaves exclusions from weight decay and gradient transformers out of a config.")
    arguments = dict(optimizer.get_config())
    if (inner := wrapped_by(optimizer)) is not None:
        arguments["optimizer"] = inner
    elif callable(rate := _keras_compat.learning_rate_setting(optimizer)):
        arguments["learning_rate"] = rate
    return arguments
