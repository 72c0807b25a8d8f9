"""Writes a policy as a SavedModel that needs only TensorFlow."""

from typing import Any

import tensorflow as tf

from rlphase._archive import PathLike, as_path
from rlphase.acting._actor import Actor
from rlphase.spaces import MASK


def export(actor: Actor, path: PathLike, format: str) -> None:
    if format != "saved_model":
        raise ValueError(f'format must be "saved_model", got {format!r}.')
    observations, actions = actor.preprocessor.observations, actor.preprocessor.actions

    def batched(entry: Any) -> tf.TensorSpec:
        return tf.TensorSpec((None, *entry.shape), entry.dtype)

    observation_spec = observations.nest([batched(leaf) for leaf in observations.spaces])
    state_spec = tf.nest.map_structure(lambda leaf: batched(leaf[0]), actor.initial_state(1))

    def act(observation: Any, state: Any, action_mask: Any = None) -> tuple[tf.Tensor, Any]:
        mask = observation[MASK] if observations.has_mask and action_mask is None else action_mask
        if mask is not None:
            mask = tf.concat([tf.cast(part, tf.bool) for part in tf.nest.flatten(mask)], axis=1)
        chosen, state = actor.choose(observations.pick(observation), state, mask)
        return actions.to_env_in_graph(chosen), state

    module = tf.Module()
    module.weights = actor.variables
    module.initial_state = tf.function(
        lambda batch_size: actor.initial_state(batch_size), [tf.TensorSpec((), tf.int32)], autograph=False
    )
    if observations.has_mask:
        space = observations.space[MASK]
        observation_spec[MASK] = batched(space) if space.shape else tuple(map(batched, space))
    module.act = tf.function(act, autograph=False)
    module.act.get_concrete_function(observation_spec, state_spec)
    for dtype in (tf.bool, tf.int8, tf.uint8, tf.int32, tf.int64, tf.float32) if actor.preprocessor.masked else ():
        module.act.get_concrete_function(observation_spec, state_spec, tf.TensorSpec((None, actions.mask_size), dtype))
    try:
        tf.saved_model.save(module, str(as_path(path)), signatures={})
    except tf.errors.OpError as error:
        raise OSError(
            f"Cannot export to {str(path)!r}: {error.message}. Choose a folder that can be written."
        ) from error
