"""Puts a checkpoint into an agent, or changes nothing. Variables are matched by group and position, never by name."""

import contextlib
import copy
import signal
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _defaults, _keras_compat
from rlphase._checks import check_type
from rlphase._keras_compat import under_policy
from rlphase._signals import HeldSignals, uninterrupted
from rlphase._storage import _format
from rlphase._storage._archive import PathLike
from rlphase._storage._schema import Damage, check_same, errors_naming, mismatch
from rlphase.buffers._buffer import Buffer
from rlphase.buffers._replay import ReplayBuffer
from rlphase.buffers._rollout import RolloutBuffer
from rlphase.checkpoints import _file
from rlphase.checkpoints._fingerprint import first_difference
from rlphase.checkpoints._registry import LEARNERS, Registry
from rlphase.inputs._spec import Spec
from rlphase.optimizers import Optimizer
from rlphase.optimizers._ownership import start_from_weights, state_in_format_1, unattached, why_inexact

_SAME_AGENT = "Build the agent as it was built then, or let rlphase.load build it."
_SAME_OPTIMIZER = "Use the optimizer that it had, or take the weights alone with weights_only=True."
_EPISODES = ("position", "observer")
"""Loading these parts breaks off the episodes in progress, which cannot be undone. So they come last."""

Groups = dict[str, list[tf.Variable]]


def restore(agents: Sequence[Any], path: PathLike, *, weights_only: bool) -> None:
    """The work of `Agent.restore`. `agents` are the agent, and then its learner if it has one."""
    check_type("weights_only", weights_only, bool)
    checkpoint = _file.read(path)
    if weights_only and len(agents) == 1:
        checkpoint = _of_the_learner(checkpoint)
    take = _restore_weights if weights_only else _restore_all
    with _built_as_saved(agents, checkpoint), HeldSignals(signal.SIGINT), errors_naming(path):
        take(agents[0].registry, agents[-1].spec, checkpoint)


@contextlib.contextmanager
def _built_as_saved(agents: Sequence[Any], checkpoint: _format.Checkpoint) -> Iterator[None]:
    """Builds the agents again in place, if the saved ones had other defaults or forms. An error undoes that."""
    before = [dict(vars(agent)) for agent in agents]
    # The forms of another kind of agent mean nothing here, and might build a huge network.
    same_kind = _kind_of_networks(agents[0].registry).items() <= checkpoint["identity"].items()
    try:
        rebuilding = False  # A new learner needs a new imitator around it.
        for agent, version, forms in reversed(list(zip(agents, checkpoint["defaults"], checkpoint["forms"]))):
            own = agent.registry.defaults
            version = version or _defaults.UNLESS_STATED
            rebuilding |= own.differ_from(version)
            rebuilding |= same_kind and any(forms.get(name, form) != form for name, form in own.forms.items())
            if rebuilding:
                call = agent.registry.construction
                kwargs = {key: _unattached(value) for key, value in call.kwargs.items()}
                with _defaults.as_of(version, forms), under_policy(call.dtype_policy):
                    type(agent).__init__(agent, *map(_unattached, call.args), **kwargs)
        yield
    except BaseException:
        for agent, attributes in zip(agents, before):
            vars(agent).clear()
            vars(agent).update(attributes)
        raise


def _unattached(argument: Any) -> Any:
    return unattached(argument) if isinstance(argument, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)) else argument


def _kind_of_networks(registry: Registry) -> dict[str, Any]:
    """The part of an agent's identity that its weights depend on."""
    return {key: value for key, value in registry.all_identity().items() if key not in ("agent", "learner")}


def _restore_all(registry: Registry, spec: Spec, checkpoint: _format.Checkpoint) -> None:
    """Checks all of a checkpoint against an agent, and only then changes the agent."""
    _check_identity(checkpoint["identity"], registry.all_identity(), checkpoint)
    saved = dict(checkpoint["variables"])
    variables = registry.all_variables()
    optimizers = registry.all_optimizers()
    architecture = checkpoint["architecture"]
    if architecture is None:
        variables |= _in_format_1(registry, variables, saved)
    for name in optimizers.keys() & saved.keys():
        variables[name], saved[name] = _paired_slots(variables[name], saved[name])
    check_same(_shapes(saved, without=optimizers), _shapes(variables, without=optimizers), _SAME_AGENT)
    check_same(_shapes(saved), _shapes(variables), _SAME_OPTIMIZER)
    if architecture is not None:
        _check_layers(architecture, registry)
        check_same(architecture["optimizers"], registry.architecture()["optimizers"], _SAME_OPTIMIZER)
    parts = registry.all_parts()
    _check_parts(parts, checkpoint["parts"], spec)
    memory = checkpoint["memory"]
    buffer = registry.buffer
    contents = None if memory is None or buffer is None else buffer.fit_contents(memory["layout"], memory["content"])
    for name, optimizer in optimizers.items():
        if reason := why_inexact(optimizer, format_1=architecture is None):
            warnings.warn(f"The {name} is restored, but does not resume exactly: {reason}.", stacklevel=4)
    with uninterrupted:
        _load(parts, checkpoint["parts"], buffer, contents)
        _assign(variables, saved)


def _restore_weights(registry: Registry, spec: Spec, checkpoint: _format.Checkpoint) -> None:
    """Takes the networks, the lone variables and the normalisers. The file may hold more of them."""
    identity = _kind_of_networks(registry)
    _check_identity({key: checkpoint["identity"].get(key) for key in identity}, identity, checkpoint)
    optimizers = registry.all_optimizers()
    variables = {name: group for name, group in registry.all_variables().items() if name not in optimizers}
    saved = {name: checkpoint["variables"][name] for name in variables if name in checkpoint["variables"]}
    parts: dict[str, _format.Part] = {}
    for prefix, each in registry.with_learner():
        for name, network in each.networks.items():
            # Leave out the seeds, which follow the weights: there may be more dropout now, or less.
            key = prefix + name
            count = len(network.weights)
            variables[key] = variables[key][:count]
            if key in saved and all(seed.dtype.kind in "iu" for seed in saved[key][count:]):
                saved[key] = saved[key][:count]
        parts[prefix + "preprocessor"] = each.preprocessor
        if isinstance(buffer := each.parts.get("buffer"), RolloutBuffer):  # The critic has learned its scale.
            parts[prefix + "buffer"] = buffer
        elif isinstance(buffer, ReplayBuffer) and buffer.reward_scale is not None:
            parts[prefix + "buffer"] = buffer.reward_scale
    check_same(_shapes(saved), _shapes(variables), _SAME_AGENT)
    if checkpoint["architecture"] is not None:
        _check_layers(checkpoint["architecture"], registry)
    _check_parts(parts, checkpoint["parts"], spec)
    with uninterrupted:
        _load(parts, checkpoint["parts"], None, None)
        _assign(variables, saved)
        for optimizer in optimizers.values():
            start_from_weights(optimizer)


def _of_the_learner(checkpoint: _format.Checkpoint) -> _format.Checkpoint:
    """An imitator's checkpoint with its learner's weights in place of its own. Any other stays as it is."""
    if "learner" not in checkpoint["identity"]:
        return checkpoint

    def learners(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(LEARNERS): value for name, value in named.items() if name.startswith(LEARNERS)}

    return {
        **checkpoint,
        "defaults": checkpoint["defaults"][1:],
        "forms": checkpoint["forms"][1:],
        "variables": learners(checkpoint["variables"]),
        "parts": learners(checkpoint["parts"]),
    }


def _paired_slots(own: list[tf.Variable], saved: list[np.ndarray]) -> tuple[list[tf.Variable], list[np.ndarray]]:
    """An optimizer's variables and their saved values, lined up where versions of Keras list them differently."""
    # Keras 3.7 alternates the slots of `use_ema` and of gradient accumulation. Later versions group them.
    averages = [index for index, slot in enumerate(own) if slot.name.endswith("_average:0")]
    sums = [index for index, slot in enumerate(own) if slot.name.endswith("_gradient_accumulator:0")]
    for order in (averages + sums, [index for pair in zip(averages, sums) for index in pair]):
        moved = dict(zip(sorted(order), order))
        slots = [own[moved.get(index, index)] for index in range(len(own))]
        if [tuple(slot.shape) for slot in slots] == [value.shape for value in saved]:
            # They also differ in the dtype of scalars, such as Adafactor's placeholders.
            return slots, [x if x.ndim else x.astype(slot.dtype.as_numpy_dtype) for slot, x in zip(slots, saved)]
    return own, saved


def _in_format_1(registry: Registry, own: Groups, saved: Mapping[str, list[Any]]) -> Groups:
    """The groups as format 1 had them. It lacked some slots and the seeds of hidden layers, which stay as they are."""
    groups = {name: state_in_format_1(optimizer) for name, optimizer in registry.all_optimizers().items()}
    for prefix, each in registry.with_learner():
        for name, network in each.networks.items():
            older = len(own[prefix + name]) - len(_keras_compat.adopted_seeds(network))
            if len(saved.get(prefix + name, ())) == older:
                groups[prefix + name] = own[prefix + name][:older]
    return groups


def _shapes(groups: Mapping[str, list[Any]], without: Container[str] = ()) -> dict[str, Any]:
    return {
        f"{name} variables": [f"{v.dtype.name}{list(v.shape)}" for v in group]
        for name, group in groups.items()
        if name not in without
    }


def _check_identity(saved: dict[str, Any], own: dict[str, Any], checkpoint: _format.Checkpoint) -> None:
    """The order of the layers depends on Keras. Where a file has an architecture, `_check_layers` sees to it."""

    def unordered(identity: dict[str, Any]) -> dict[str, Any]:
        return {key: sorted(x) if x and key.endswith(" layers") else x for key, x in identity.items()}

    if checkpoint["architecture"] is None or unordered(saved) != unordered(own):
        check_same(saved, own, _SAME_AGENT)


def _check_layers(saved: _format.Architecture, registry: Registry) -> None:
    for name, network in registry.all_networks().items():
        if difference := first_difference(saved["layers"][name], saved["keras"], network):
            raise mismatch(f"a layer of the {name} network", *difference, _SAME_AGENT)


def _check_parts(parts: Mapping[str, _format.Part], saved: Mapping[str, Any], spec: Spec) -> None:
    """Refuses saved parts before any is loaded.

    Most parts check a snapshot as they load it, which can be undone. Those whose loading cannot be undone, because
    it breaks off episodes, have a `check_snapshot`.
    """
    for name, part in parts.items():
        if name not in saved:
            raise Damage(f"it lacks the part {name!r}")
        if hasattr(part, "check_snapshot"):
            part.check_snapshot(saved[name], spec)


def _load(parts: Mapping[str, _format.Part], saved: Mapping[str, Any], buffer: Buffer | None, contents: Any) -> None:
    """A generator or a user's own part shows only by loading whether it can, so a failure is undone."""
    episodes = [name for name in parts if name.removeprefix(LEARNERS) in _EPISODES]
    before = {name: copy.deepcopy(part.snapshot()) for name, part in parts.items() if name not in episodes}
    # A replay is too large to copy, but has checked all that could fail.
    may_fail = buffer is not None and contents is not None and not isinstance(buffer, ReplayBuffer)
    own_contents = copy.deepcopy(buffer.contents()) if buffer is not None and may_fail else None
    try:
        for name in before:
            parts[name].load(saved[name])
        if buffer is not None:
            buffer.load_contents(contents)
    except BaseException:
        for name, snapshot in before.items():
            parts[name].load(snapshot)
        if buffer is not None and may_fail:
            buffer.load_contents(own_contents)
        raise
    for name in episodes:
        parts[name].load(saved[name])


def _assign(variables: Groups, saved: Mapping[str, list[np.ndarray]]) -> None:
    for name, group in variables.items():
        for variable, value in zip(group, saved[name]):
            variable.assign(np.array(value))
