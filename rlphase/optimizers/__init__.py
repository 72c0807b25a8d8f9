"""Optimizers that emit explicit deltas, and compose."""

from rlphase.optimizers._adam import Adam
from rlphase.optimizers._evolutionary import Evolutionary
from rlphase.optimizers._global import Global
from rlphase.optimizers._gradient import Gradient
from rlphase.optimizers._natural_gradient import NaturalGradient
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Problem
from rlphase.optimizers._synchronization import Synchronization
from rlphase.optimizers._variables import apply_deltas
from rlphase.optimizers._wrappers import Clip, DoubleCheck, LineSearch, MultiStep, Plus, Subsample

__all__ = [
    "Adam",
    "Clip",
    "DoubleCheck",
    "Evolutionary",
    "Global",
    "Gradient",
    "LineSearch",
    "MultiStep",
    "NaturalGradient",
    "Optimizer",
    "Plus",
    "Problem",
    "Subsample",
    "Synchronization",
    "apply_deltas",
]
