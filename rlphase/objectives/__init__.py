"""What optimizers minimise."""

from rlphase.objectives._distributions import Distribution, Gaussian, Softmax
from rlphase.objectives._objective import Objective
from rlphase.objectives._policies import DeterministicPolicyGradient, Entropy, PolicyGradient
from rlphase.objectives._values import Categorical, Value, categorical_loss, project, value_loss

__all__ = [
    "Categorical",
    "DeterministicPolicyGradient",
    "Distribution",
    "Entropy",
    "Gaussian",
    "Objective",
    "PolicyGradient",
    "Softmax",
    "Value",
    "categorical_loss",
    "project",
    "value_loss",
]
