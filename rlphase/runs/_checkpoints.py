"""Saving and restoring all that an agent is."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from rlphase import _archive

_KIND, _VERSION = "checkpoint", 1


class Part(Protocol):
    """A holder of state that is not in variables."""

    def snapshot(self) -> Any: ...
    def load(self, snapshot: Any) -> None: ...


class Memory(Part, Protocol):
    """A part that may be left out, and then loads None."""

    def layout(self) -> dict[str, Any]: ...


class Contents:
    """What an agent gives to be saved. Variables are matched by group and position, never by name."""

    def __init__(
        self, identity: dict[str, Any], variables: dict[str, list[tf.Variable]], parts: dict[str, Part], memory: Memory
    ) -> None:
        self.identity, self.variables, self.parts, self.memory = identity, variables, parts, memory

    def save(self, path: _archive.PathLike, *, memory: bool, run: Any = None) -> None:
        content = {
            "identity": self.identity,
            "variables": {name: [np.asarray(v.numpy()) for v in group] for name, group in self.variables.items()},
            "parts": {name: part.snapshot() for name, part in self.parts.items()},
            "memory": {"layout": self.memory.layout(), "content": self.memory.snapshot()} if memory else None,
            "run": run,
        }
        _archive.write(path, _KIND, _VERSION, content)

    def restore(self, path: _archive.PathLike) -> Any:
        """Changes nothing until all has been checked. Returns the `run` that was saved."""
        content = _archive.read(path, _KIND, _VERSION)
        memory = content["memory"]
        _check_same(path, content["identity"], self.identity)
        _check_same(path, _shapes(content["variables"]), _shapes(self.variables))
        if memory is not None:
            _check_same(path, memory["layout"], self.memory.layout())
        for name, group in self.variables.items():
            for variable, value in zip(group, content["variables"][name]):
                variable.assign(np.array(value))
        for name, part in self.parts.items():
            part.load(content["parts"][name])
        self.memory.load(memory and memory["content"])
        return content["run"]


def read_run(path: _archive.PathLike) -> Any:
    return _archive.read(path, _KIND, _VERSION)["run"]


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


class Generator:
    """A NumPy generator as a part."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._bits = generator.bit_generator

    def snapshot(self) -> Any:
        return self._bits.state

    def load(self, snapshot: Any) -> None:
        self._bits.state = snapshot


class Attributes:
    """Plain attributes of an object as a part. Each is saved under its name, less a leading underscore."""

    def __init__(self, owner: object, *names: str) -> None:
        self._owner, self._names = owner, names

    def snapshot(self) -> Any:
        return {name.lstrip("_"): getattr(self._owner, name) for name in self._names}

    def load(self, snapshot: Any) -> None:
        for name in self._names:
            value = snapshot[name.lstrip("_")]
            setattr(
                self._owner,
                name,
                tf.nest.map_structure(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, value),
            )
