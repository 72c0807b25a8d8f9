"""Settings that change over a run."""

import dataclasses
import math
from typing import Any, TypeAlias

import tensorflow as tf

from rlphase._checks import check_count, check_number

__all__ = ["Linear"]


@dataclasses.dataclass(frozen=True)
class Linear:
    """Goes from `start` to `end` over `steps` steps, and then stays there.

    In an agent the steps are `agent.steps`; in an optimizer used alone they are its own calls.
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_count("steps", self.steps)

    def __call__(self, step: Any) -> Any:
        """The value at `step`, which is a number or a scalar tensor."""
        if isinstance(step, tf.Tensor):
            share = tf.minimum(tf.cast(step, tf.float32) / self.steps, 1.0)
        else:
            share = min(step / self.steps, 1.0)
        return (1.0 - share) * self.start + share * self.end


Rate: TypeAlias = float | Linear


def value_at(rate: Rate, step: Any) -> Any:
    return rate(step) if isinstance(rate, Linear) else float(rate)


def check_rate(name: str, rate: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> None:
    if callable(rate) and not isinstance(rate, Linear):
        raise TypeError(
            f"{name} must be a number or an rlphase.schedules.Linear, got {rate!r}. "
            "A Keras schedule belongs in a Keras optimizer."
        )
    for value in (rate.start, rate.end) if isinstance(rate, Linear) else (rate,):
        check_number(name, value, low, high, above=above)
