"""A policy as a SavedModel, which needs only TensorFlow."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from rlphase._types import Nest
from rlphase.acting._actor import Actor
from rlphase.export._signature import Signature, batched
from rlphase.spaces import MASK
from rlphase.spaces._members import Leaf, Structure

GRAPH = "saved_model.pb"
_MASK_DTYPES = (tf.bool, tf.int8, tf.uint8, tf.int32, tf.int64, tf.float32)


def save(actor: Actor, folder: str) -> None:
    """Writes `serving_default`, and `act` and `initial_state` for callers in Python."""
    module = tf.Module()
    module.weights = actor.variables
    module.initial_state = tf.function(
        lambda batch_size: actor.initial_state(batch_size), [tf.TensorSpec((), tf.int32)], autograph=False
    )
    module.act = _traced_act(actor)
    tf.saved_model.save(module, folder, signatures=Signature(actor).function.get_concrete_function())


def _traced_act(actor: Actor) -> Any:
    """The function `act`, on nests. It is traced without a mask, and with one in each of the usual dtypes."""
    observations = actor.preprocessor.observations
    actions = actor.preprocessor.actions
    with_mask = Structure(observations.space, "observation")

    def act(observation: Nest, state: Nest, action_mask: Nest = None) -> tuple[Nest, Nest]:
        if action_mask is None and observations.has_mask:
            action_mask = with_mask.nest(_pick(observation, with_mask.leaves))[MASK]
        mask = None if action_mask is None else actions.masks.read_in_graph(action_mask)
        chosen, state = actor.choose(_pick(observation, observations.leaves), state, mask)
        return _with_text_keys(actions.to_env_in_graph(chosen)), state

    observation = _with_text_keys(with_mask.nest([batched(leaf.space) for leaf in with_mask.leaves]))
    state = tf.nest.map_structure(lambda leaf: batched(leaf[0]), actor.initial_state(1))
    function = tf.function(act, autograph=False)
    function.get_concrete_function(observation, state)
    for dtype in _MASK_DTYPES if actor.preprocessor.masked else ():
        function.get_concrete_function(observation, state, tf.TensorSpec((None, actions.mask_size), dtype))
    return function


def _with_text_keys(member: Nest) -> Nest:
    """A SavedModel can hold no dict with other keys than strings."""
    if isinstance(member, dict):
        return {_text(key): _with_text_keys(value) for key, value in member.items()}
    return tuple(map(_with_text_keys, member)) if isinstance(member, tuple) else member


def _text(key: Any) -> str:
    return key if isinstance(key, str) else str(key)


def _pick(member: Nest, leaves: list[Leaf]) -> list[tf.Tensor]:
    """The values of `leaves` in a nest whose keys have been turned into strings."""
    values = []
    for leaf in leaves:
        value = member
        for key in leaf.path:
            value = value[_text(key) if isinstance(value, dict) else key]
        values.append(value)
    return values


def exported_files(folder: Path) -> set[Path]:
    """The files of a folder that `save` wrote there. There are none if its SavedModel is not from rlphase."""
    try:
        graph = saved_model_pb2.SavedModel.FromString((folder / GRAPH).read_bytes()).meta_graphs[0]
        attributes = {child.local_name for child in graph.object_graph_def.nodes[0].children}
    except (FileNotFoundError, DecodeError, IndexError):
        return set()
    assets = [folder / "assets" / Path(asset.filename).name for asset in graph.asset_file_def]
    files = {folder / GRAPH, folder / "fingerprint.pb", *folder.glob("variables/variables.*"), *assets}
    return files if {"act", "initial_state"} <= attributes else set()
