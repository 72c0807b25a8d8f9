"""Writes an agent to a checkpoint, and reads a checkpoint of any format version."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from rlphase import _defaults
from rlphase._storage import _archive, _format
from rlphase._storage._schema import Refusal, check_schema, errors_naming
from rlphase.checkpoints._describe import Undescribable, describe, entry
from rlphase.checkpoints._migrations import VERSION, migrate
from rlphase.checkpoints._registry import Construction, Registry, is_built_in
from rlphase.demonstrations._demonstrations import Demonstrations, LeftOut, episode_fields

_KIND = "checkpoint"


def save(registry: Registry, path: _archive.PathLike, *, memory: bool, run: dict[str, Any] | None = None) -> None:
    """Writes a checkpoint. With `memory`, it holds the buffer's steps and the demonstrations."""
    with registry.guard.saving():
        _archive.write(path, _KIND, VERSION, _content(registry, memory, run))
    registry.stamps.add(stamp(path))


def stamp(path: _archive.PathLike) -> tuple[int, bytes]:
    """Tells one checkpoint from another, by its size and the checksum that it ends with."""
    with open(_archive.as_path(path), "rb") as file:
        return file.seek(-4, os.SEEK_END), file.read()


def _content(registry: Registry, memory: bool, run: dict[str, Any] | None) -> _format.Checkpoint:
    buffer = registry.buffer
    defaults = [each.defaults for each in (registry, registry.learner) if each is not None]
    return {
        "identity": registry.all_identity(),
        "defaults": [each.version if each.mattered else None for each in defaults],
        "forms": [each.forms for each in defaults],
        "architecture": registry.architecture(),
        "recipe": recipe_of(registry, memory),
        "variables": {name: [np.asarray(v.numpy()) for v in group] for name, group in registry.all_variables().items()},
        "parts": {name: part.snapshot() for name, part in registry.all_parts().items()},
        "memory": {"layout": buffer.layout(), "content": buffer.contents()} if memory and buffer else None,
        "run": run,
    }


def read(path: _archive.PathLike) -> _format.Checkpoint:
    """A checkpoint of any version, in the present format."""
    version, content = _archive.read_with_version(path, _KIND, VERSION)
    with errors_naming(path):
        checkpoint = migrate(content, version)
        check_schema(checkpoint, _format.Checkpoint, "its content")
        if version > 1:  # Only format 1 may lack these.
            check_schema(checkpoint["architecture"], _format.Architecture, "its architecture")
            check_schema(checkpoint["recipe"], _format.Recipe, "its recipe")
        if any(each > _defaults.LATEST for each in checkpoint["defaults"] if each is not None):
            raise Refusal("was built with the defaults of a newer rlphase. Upgrade rlphase.")
    return checkpoint


def recipe_of(registry: Registry, memory: bool, *, initializers: bool = False) -> _format.Recipe:
    """The call that built an agent, for `load`. It never fails: what cannot be described is noted as unknown."""
    construction = registry.construction
    is_stock = is_built_in(construction.agent_class)
    positional, named = _by_name(construction)
    if is_stock:  # Spelled out, so that no later default changes them.
        named |= {
            "config": named.get("config") or construction.agent_class.config_class(),
            "seed": registry.randomness.seed,
        }

    # A default optimizer is spelled out too, once it has been given another learning rate.
    parameters = inspect.signature(construction.agent_class.__init__).parameters
    named |= {name: each for name, each in registry.retuned().items() if name in parameters and not named.get(name)}

    def argument(value: Any) -> _format.Description:
        return _argument(value, registry, memory, initializers)

    return {
        "agent": construction.agent_class.__name__,
        "is_stock": is_stock,
        "dtype_policy": construction.dtype_policy,
        "positional": [_or_unknown(argument, value) for value in positional],
        "arguments": {name: _or_unknown(argument, named[name]) for name in sorted(named)},
    }


def _by_name(construction: Construction) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that have no name, since the constructor takes `*args`; and the others by name."""
    _, *parameters = inspect.signature(construction.agent_class.__init__).parameters.values()
    leading = parameters[: len(construction.args)]
    if len(leading) < len(construction.args) or any(each.kind != each.POSITIONAL_OR_KEYWORD for each in leading):
        return construction.args, dict(construction.kwargs)
    return (), {each.name: value for each, value in zip(leading, construction.args)} | construction.kwargs


def described(value: Any) -> _format.Description:
    """`describe`, which never fails: what it cannot describe is noted as unknown."""
    return _or_unknown(describe, value)


def _or_unknown(describer: Callable[[Any], _format.Description], value: Any) -> _format.Description:
    try:
        return describer(value)
    except Undescribable as error:
        return entry("unknown", what=str(error))
    except Exception:  # A `get_config` may raise anything.
        return entry("unknown", what=type(value).__name__)


def _argument(value: Any, registry: Registry, memory: bool, initializers: bool) -> _format.Description:
    """`describe`, and the kinds that can only be a whole argument of an agent."""
    is_learner = getattr(value, "registry", None) is registry.learner
    if is_learner and registry.learner is not None:
        return entry("learner", recipe=recipe_of(registry.learner, memory))
    if isinstance(value, Demonstrations):
        is_kept = memory and not isinstance(value, LeftOut)
        return entry("demonstrations", episodes=describe(episode_fields(value)) if is_kept else None)
    if dataclasses.is_dataclass(value) and type(value) is registry.construction.agent_class.config_class:
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return entry("config", **{name: described(getattr(value, name)) for name in names})
    made = [registry.networks[name] for name, factory in registry.factories.items() if factory is value]
    return _factory(made, initializers) if made and value is not None else describe(value)


def _factory(networks: list[Any], initializers: bool) -> _format.Entry:
    """Describes a factory by the networks that it made. Calling it once more could be slow, or have effects."""
    for sequential_inputs in (True, False):
        first, *others = (
            describe(each, sequential_inputs=sequential_inputs, initializers=initializers) for each in networks
        )
        if all(other == first for other in others):
            return entry("factory", makes=first)
    raise Undescribable("factory that makes different networks")
