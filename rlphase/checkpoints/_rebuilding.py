"""Restores an agent, after building it again in place if its checkpoint was written under other defaults."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from typing import Any

from rlphase import _defaults, _keras_compat
from rlphase._checks import check_type
from rlphase._dtype_policy import global_policy, under_policy
from rlphase._signals import HeldSignals
from rlphase._storage._archive import PathLike
from rlphase._storage._schema import errors_naming
from rlphase.checkpoints import _file, _restoring
from rlphase.checkpoints._registry import Construction
from rlphase.optimizers import Optimizer
from rlphase.optimizers._ownership import unattached

_CONSTRUCTION = "_construction"


def remember_construction(agent: object, config_class: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(agent)[_CONSTRUCTION] = Construction(type(agent), config_class, args, kwargs, global_policy())


def construction_of(agent: object) -> Construction:
    return vars(agent)[_CONSTRUCTION]


def restore(agents: Sequence[Any], path: PathLike, *, weights_only: bool) -> None:
    """Takes an agent, and then its learner if it has one."""
    check_type("weights_only", weights_only, bool)
    checkpoint = _file.read(path)
    if weights_only and len(agents) == 1:
        checkpoint = _restoring.of_the_learner(checkpoint)
    take = _restoring.restore_weights if weights_only else _restoring.restore
    with _built_as_of(agents, checkpoint["defaults"]):
        spec = agents[-1].spec
        with HeldSignals(signal.SIGINT), errors_naming(path):
            take(agents[0].registry, spec, checkpoint)


def _unused(argument: Any) -> Any:
    return unattached(argument) if isinstance(argument, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)) else argument


@contextlib.contextmanager
def _built_as_of(agents: Sequence[Any], versions: Sequence[int | None]) -> Iterator[None]:
    """Gives each agent its version of the defaults. An error leaves them as they were."""
    before = [dict(vars(agent)) for agent in agents]
    try:
        rebuilding = False
        for agent, version in reversed(list(zip(agents, versions))):
            own = agent.registry.defaults
            rebuilding |= own.mattered and version not in (None, own.version)
            if rebuilding:
                call = construction_of(agent)
                args, kwargs = map(_unused, call.args), {key: _unused(x) for key, x in call.kwargs.items()}
                with _defaults.as_of(version or own.version), under_policy(call.dtype_policy):
                    type(agent).__init__(agent, *args, **kwargs)
        yield
    except BaseException:
        for agent, attributes in zip(agents, before):
            vars(agent).clear()
            vars(agent).update(attributes)
        raise
