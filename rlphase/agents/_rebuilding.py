"""Builds an agent again, in place, with the defaults that a checkpoint was written under."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rlphase import _defaults, _stack
from rlphase.optimizers import Optimizer
from rlphase.optimizers._ownership import unattached

_ARGUMENTS = "_arguments"


def remember_arguments(agent: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(agent)[_ARGUMENTS] = args, kwargs


def _unused(argument: Any) -> Any:
    return unattached(argument) if isinstance(argument, (Optimizer, *_stack.OPTIMIZER_TYPES)) else argument


@contextlib.contextmanager
def built_as_of(agents: Sequence[Any], versions: Sequence[int | None]) -> Iterator[None]:
    """Takes an agent, then its learner if it has one, and the version for each. An error leaves them as they were."""
    before = [dict(vars(agent)) for agent in agents]
    try:
        rebuilding = False
        for agent, version in reversed(list(zip(agents, versions))):
            own = agent.registry.defaults
            rebuilding |= own.mattered and version not in (None, own.version)
            if rebuilding:
                args, kwargs = vars(agent)[_ARGUMENTS]
                with _defaults.as_of(version or own.version):
                    type(agent).__init__(agent, *map(_unused, args), **{key: _unused(x) for key, x in kwargs.items()})
        yield
    except BaseException:
        for agent, attributes in zip(agents, before):
            vars(agent).clear()
            vars(agent).update(attributes)
        raise
