"""A policy as one function of flat, named tensors: the signature that every export format has.

docs/export.md specifies the names.
"""

import copy
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _tf_internals
from rlphase.acting._actor import Actor
from rlphase.spaces import MASK, Actions
from rlphase.spaces._members import Leaf

_EPISODE_START = "episode_start"
_NARROWER = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.uint64): np.dtype(np.int64)}
"""The dtypes in which LiteRT cannot compute, and those that stand in for them."""


def batched(like: Any, name: str | None = None) -> tf.TensorSpec:
    """The spec of a batch of tensors with the shape and dtype of `like`."""
    return tf.TensorSpec((None, *like.shape), like.dtype, name)


class Signature:
    """An actor's greedy step, from observations, masks and state to actions and the next state.

    Runtimes have few ops for the rarer dtypes, so those are cast as they come in and go out.

    Args:
        for_litert: whether to do without what LiteRT lacks: arithmetic in float64, and casts of uint64.

    Attributes:
        inputs: the named specs of the arguments of `function`.
        function: gives a dict of the named outputs.
    """

    def __init__(self, actor: Actor, *, for_litert: bool = False) -> None:
        self._actor = actor
        self._for_litert = for_litert
        self._observations = actor.preprocessor.observations
        self._actions = actor.preprocessor.actions
        self._observation_names = _names("observation", self._observations.leaves)
        self._action_names = _names("action", self._actions.structure.leaves, taken=[MASK])
        self._working_dtypes = _working_dtypes(actor, for_litert=for_litert)
        start = actor.flat_state(None, 1)
        self._inner_dtypes, outer_dtypes = self._state_dtypes(start)
        self._start = [leaf.astype(dtype.as_numpy_dtype) for leaf, dtype in zip(start, outer_dtypes)]

        self.inputs = list(map(batched, self._observations.spaces, self._observation_names))
        if actor.preprocessor.masked:
            self.inputs.append(tf.TensorSpec((None, self._actions.mask_size), tf.bool, MASK))
        if self._start:
            self.inputs.append(tf.TensorSpec((None,), tf.bool, _EPISODE_START))
        self.inputs += [batched(leaf[0], f"state_{index}") for index, leaf in enumerate(self._start)]
        self.function: _tf_internals.Function = tf.function(self._step, self.inputs, autograph=False)

    def _state_dtypes(self, state: list[np.ndarray]) -> tuple[list[tf.DType], list[tf.DType]]:
        """The dtypes of the flat state as the actor gets it, and as the caller does. Stacked frames come last."""
        stacked = self._actor.preprocessor.frame_stack > 1
        frames = self._working_dtypes if stacked else []
        own = [tf.as_dtype(leaf.dtype) for leaf in state[: len(state) - len(frames)]]
        outer = [tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype for dtype in own]
        return own + frames, outer + frames

    def _step(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors)}
        leaves = [self._cast(given[name], dtype) for name, dtype in zip(self._observation_names, self._working_dtypes)]
        state = [
            tf.cast(_restarted(given[f"state_{index}"], start, given[_EPISODE_START]), dtype)
            for index, (start, dtype) in enumerate(zip(self._start, self._inner_dtypes))
        ]
        masks = self._actions.masks.read_in_graph(given[MASK]) if MASK in given else None
        chosen, next_state = self._actor.choose(leaves, self._actor.nested_state(state), masks)
        if self._for_litert:
            actions = _narrow_to_env(self._actions, chosen)
        else:
            actions = self._actions.structure.pick(self._actions.to_env_in_graph(chosen))
        outputs = dict(zip(self._action_names, actions))
        for index, (leaf, start) in enumerate(zip(tf.nest.flatten(next_state), self._start)):
            outputs[f"next_state_{index}"] = tf.cast(leaf, start.dtype)
        return outputs

    def _cast(self, leaf: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if not self._for_litert or leaf.dtype != tf.uint64:
            return tf.cast(leaf, dtype)
        signed = tf.cast(tf.bitcast(leaf, tf.int64), dtype)
        return tf.where(signed < 0, signed + 2.0**64, signed) if dtype.is_floating else signed


def _names(prefix: str, leaves: Sequence[Leaf], taken: Iterable[str] = ()) -> list[str]:
    """A different name for each leaf, made of the characters that every format keeps."""
    names: list[str] = []
    for leaf in leaves:
        plain = re.sub(r"[^a-z0-9]", "_", "_".join([prefix, *map(str, leaf.path)]).lower())
        numbered = (f"{plain}_{number}" for number in itertools.count(2))
        names.append(next(name for name in itertools.chain([plain], numbered) if name not in (*taken, *names)))
    return names


def _working_dtypes(actor: Actor, *, for_litert: bool) -> list[tf.DType]:
    """The dtype that each leaf is cast to on its way to the network: float64 only where float32 would blur it."""
    dtypes = []
    for index, leaf in enumerate(actor.preprocessor.observations.leaves):
        is_wide = actor.preprocessor.normalizer.needs_float64(index)
        if is_wide and for_litert:
            warnings.warn(
                f"LiteRT computes in float32, which blurs the {leaf.name}: a feature varies little around a large "
                'offset. Subtract the offset in the env, or export with format="onnx" or "saved_model".',
                stacklevel=6,
            )
        is_discrete = isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
        dtypes.append(tf.int64 if is_discrete else tf.float64 if is_wide and not for_litert else tf.float32)
    return dtypes


def _restarted(state: tf.Tensor, start: np.ndarray, episode_start: tf.Tensor) -> tf.Tensor:
    """The state, with `start` in the rows where an episode starts. LiteRT broadcasts few axes, so it is flattened."""
    rows = tf.reshape(state, [-1, math.prod(start.shape)])
    rows = tf.where(tf.reshape(episode_start, [-1, 1]), start.reshape(1, -1), rows)
    return tf.reshape(rows, [-1, *start.shape[1:]])


def _narrow_to_env(actions: Actions, chosen: tf.Tensor) -> list[tf.Tensor]:
    """The leaves of `actions.to_env_in_graph(chosen)`, computed in narrower dtypes."""
    narrowed = copy.deepcopy(actions)
    for leaf in narrowed.structure.leaves:
        leaf.space.dtype = _NARROWER.get(leaf.space.dtype, leaf.space.dtype)
    values = narrowed.structure.pick(narrowed.to_env_in_graph(chosen))
    return [_widened(value, leaf.space) for value, leaf in zip(values, actions.structure.leaves)]


def _widened(value: tf.Tensor, space: Any) -> tf.Tensor:
    """An action in the dtype of its space again."""
    if space.dtype == np.uint64:
        return tf.bitcast(value, tf.uint64)
    if space.dtype != np.float64:
        return value
    # The float32 nearest to a bound may lie outside the space.
    low = -_float32_at_most(-space.low)
    high = _float32_at_most(space.high)
    return tf.cast(tf.minimum(tf.maximum(value, low), high), tf.float64)


def _float32_at_most(bound: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        nearest = np.asarray(bound, np.float32)
        return np.where(nearest > bound, np.nextafter(nearest, np.float32(-np.inf)), nearest)
