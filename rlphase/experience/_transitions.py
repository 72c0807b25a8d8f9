"""The records that pass between environments, memories and updates."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlphase.spaces import MASK, Actions, Leaves, Observations


class Sight(NamedTuple):
    """What the agent sees of one env at one moment."""

    leaves: Leaves
    mask: np.ndarray | None


class Transition(NamedTuple):
    """One true step of one env, or a stack of them."""

    stream: Any
    """Which env it came from."""
    first: Any
    """Whether it does not continue the stream's previous transition."""
    before: Sight
    action: Any
    reward: Any
    after: Sight
    """At the end of an episode, the final observation."""
    terminated: Any
    state: Leaves
    """The network's state before it saw `before`."""
    next_state: Leaves


class Steps(NamedTuple):
    """Single steps without their rewards, as a discriminator judges them."""

    observations: Leaves
    actions: Any
    next_observations: Leaves


Relabel: TypeAlias = Callable[[Steps, np.ndarray], np.ndarray]
"""Gives rewards in place of the env's, from the steps and whether each terminated."""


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


class Sequences(NamedTuple):
    """Consecutive rows of one env: `burn_in`, then L that are learned from, then `n_step` to bootstrap from."""

    observations: Leaves
    """`[B, W, ...]`"""
    resets: Any
    """`[B, W]`, true at the first row of an episode."""
    state: Leaves
    """`[B, ...]`, stored when the first row was acted on."""
    steps: Batch
    """`[B, L]`, without observations."""
    acted: Any
    """`[B, L]`, false at the final observation of an episode, which has no action and no loss."""
    bootstrap: Any
    """`[B, L]`, the position in the window that each step bootstraps from."""


def see(observations: Observations, actions: Actions, observation: Any, mask: Any) -> Sight:
    """Checks one observation, and finds its mask."""
    leaves = observations.split(observation)
    if mask is None and observations.has_mask:
        mask = observation[MASK]
    return Sight(leaves, None if mask is None else actions.as_mask(mask))


def as_reward(reward: Any) -> float:
    value = float(reward) if isinstance(reward, float | int) else _only_number(reward)
    if not math.isfinite(value):
        raise ValueError(
            f"The reward is {value}, and NaN or infinity cannot be learned from. Mend the env, or replace "
            "such rewards with gymnasium.wrappers.TransformReward."
        )
    return value


def _only_number(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"The reward must be one number, got {reward!r}.")
    return float(array.item())


def stack_sights(sights: Sequence[Sight]) -> Sight:
    leaves = [np.array([row[index] for row, _ in sights]) for index in range(len(sights[0][0]))]
    masks = [mask for _, mask in sights]
    known = next((mask for mask in masks if mask is not None), None)
    if known is None:
        return Sight(leaves, None)
    return Sight(leaves, np.array([np.ones_like(known) if mask is None else mask for mask in masks]))


def unstack_sights(leaves: Leaves, masks: np.ndarray | None) -> list[Sight]:
    rows = zip(*[np.array(leaf) for leaf in leaves])
    return [Sight(row, None if masks is None else np.array(masks[index])) for index, row in enumerate(rows)]


def same_leaves(first: Leaves, second: Leaves) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(first, second))
