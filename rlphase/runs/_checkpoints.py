"""Saving and restoring all that an agent is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _archive, _stack, _stored
from rlphase._signals import uninterrupted
from rlphase.runs import _format_1
from rlphase.runs._registry import Registry

_KIND, _VERSION = "checkpoint", 2


def save(registry: Registry, path: _archive.PathLike, *, memory: bool, run: dict[str, Any] | None = None) -> None:
    buffer = registry.buffer
    defaults = [each.defaults for _, each in registry.with_learner()][::-1]
    checkpoint: _stored.Checkpoint = {
        "identity": registry.all_identity(),
        "defaults": [each.version if each.mattered else None for each in defaults],
        "variables": {name: [np.asarray(v.numpy()) for v in group] for name, group in registry.all_variables().items()},
        "parts": {name: part.snapshot() for name, part in registry.all_parts().items()},
        "memory": {"layout": buffer.layout(), "content": buffer.contents()} if memory and buffer else None,
        "run": run,
    }
    _archive.write(path, _KIND, _VERSION, checkpoint)


def read(path: _archive.PathLike) -> _stored.Checkpoint:
    """A checkpoint of any version, in the present format."""
    version, content = _archive.read_with_version(path, _KIND, _VERSION)
    return _format_1.migrate(content) if version == 1 else content


def restore(registry: Registry, checkpoint: _stored.Checkpoint, path: _archive.PathLike) -> None:
    """Changes nothing until all has been checked. Variables are matched by group and position, never by name."""
    memory, variables, buffer = checkpoint["memory"], registry.all_variables(), registry.buffer
    _check_same(path, checkpoint["identity"], registry.all_identity())
    _leave_out_new_seeds(registry, variables, checkpoint["variables"])
    _check_same(path, _shapes(checkpoint["variables"]), _shapes(variables))
    if memory is not None and buffer is not None:
        _check_same(path, memory["layout"], buffer.layout())
    with uninterrupted:
        for name, group in variables.items():
            for variable, value in zip(group, checkpoint["variables"][name]):
                variable.assign(np.array(value))
        for name, part in registry.all_parts().items():
            part.load(checkpoint["parts"][name])
        if buffer is not None:
            buffer.load_contents(memory and memory["content"])


def _leave_out_new_seeds(registry: Registry, own: dict[str, list[tf.Variable]], saved: Mapping[str, list[Any]]) -> None:
    """Format 1 was written before the seeds of hidden layers were found. They keep the values that they have."""
    for prefix, each in registry.with_learner():
        for name, network in each.networks.items():
            older = len(own[prefix + name]) - len(_stack.adopted_seeds(network))
            if len(saved.get(prefix + name, ())) == older:
                del own[prefix + name][older:]


def _shapes(groups: Mapping[str, list[Any]]) -> dict[str, Any]:
    return {
        f"{name} variables": [f"{tf.as_dtype(v.dtype).name}{list(v.shape)}" for v in group]
        for name, group in groups.items()
    }


def _check_same(path: _archive.PathLike, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for key in {**own, **saved}:
        if saved.get(key) != own.get(key):
            raise ValueError(
                f"{str(path)!r} belongs to another kind of agent, so nothing was restored. For {key}, it has "
                f"{saved.get(key)!r} and this agent has {own.get(key)!r}. Build the agent as it was built then."
            )
