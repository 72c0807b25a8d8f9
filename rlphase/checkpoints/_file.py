"""Writing and reading all that an agent is."""

from typing import Any

import numpy as np

from rlphase import _defaults
from rlphase._storage import _archive, _format
from rlphase._storage._schema import Refusal, check_schema, errors_naming
from rlphase.checkpoints import _migrations
from rlphase.checkpoints._recipe import recipe
from rlphase.checkpoints._registry import Registry

_KIND, _VERSION = "checkpoint", 2


def save(registry: Registry, path: _archive.PathLike, *, memory: bool, run: dict[str, Any] | None = None) -> None:
    buffer = registry.buffer
    defaults = [each.defaults for _, each in registry.with_learner()][::-1]
    checkpoint: _format.Checkpoint = {
        "identity": registry.all_identity(),
        "defaults": [each.version if each.mattered else None for each in defaults],
        "architecture": registry.architecture(),
        "recipe": recipe(registry, memory=memory),
        "variables": {name: [np.asarray(v.numpy()) for v in group] for name, group in registry.all_variables().items()},
        "parts": {name: part.snapshot() for name, part in registry.all_parts().items()},
        "memory": {"layout": buffer.layout(), "content": buffer.contents()} if memory and buffer else None,
        "run": run,
    }
    _archive.write(path, _KIND, _VERSION, checkpoint)


def read(path: _archive.PathLike) -> _format.Checkpoint:
    """A checkpoint of any version, in the present format."""
    version, content = _archive.read_with_version(path, _KIND, _VERSION)
    with errors_naming(path):
        checkpoint = _migrations.migrate(content) if version == 1 else content
        check_schema(checkpoint, _format.Checkpoint, "its content")
        if version > 1:
            check_schema(checkpoint["architecture"], _format.Architecture, "its architecture")
            check_schema(checkpoint["recipe"], _format.Recipe, "its recipe")
        if any(each > _defaults.LATEST for each in checkpoint["defaults"] if each is not None):
            raise Refusal("was built with the defaults of a newer rlphase. Upgrade rlphase.")
    return checkpoint
