"""Describes the call that built an agent, so that `rlphase.load` can make it again."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from rlphase._storage import _format
from rlphase.checkpoints._describe import Describer, Undescribable, entry
from rlphase.checkpoints._registry import Construction, Registry
from rlphase.demonstrations._demonstrations import Demonstrations, LeftOut, episode_fields


def recipe(registry: Registry, *, memory: bool) -> _format.Recipe:
    """It never fails: an argument that cannot be described is noted as unknown. `memory` keeps demonstrations."""
    construction = registry.construction
    is_stock = construction.agent_class.__module__.startswith("rlphase.")
    positional, named = _by_name(construction)
    if is_stock:  # Spelled out, so that no later default changes them.
        named |= {"config": named.get("config") or construction.config_class(), "seed": registry.randomness.seed}

    def describe(value: Any) -> _format.Description:
        return _or_unknown(lambda: _argument(value, registry, memory), value)

    return {
        "agent": construction.agent_class.__name__,
        "is_stock": is_stock,
        "dtype_policy": construction.dtype_policy,
        "positional": [describe(value) for value in positional],
        "arguments": {name: describe(named[name]) for name in sorted(named)},
    }


def _by_name(construction: Construction) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that have no name, and the others."""
    agent_class: Any = construction.agent_class
    _, *parameters = inspect.signature(agent_class.__init__).parameters.values()
    leading = parameters[: len(construction.args)]
    if len(leading) < len(construction.args) or any(each.kind != each.POSITIONAL_OR_KEYWORD for each in leading):
        return construction.args, dict(construction.kwargs)
    return (), {each.name: value for each, value in zip(leading, construction.args)} | construction.kwargs


def _or_unknown(describe: Callable[[], _format.Description], value: Any) -> _format.Description:
    try:
        return describe()
    except Undescribable as error:
        return entry("unknown", what=str(error))
    except Exception:  # A `get_config` may raise anything.
        return entry("unknown", what=type(value).__name__)


def _argument(value: Any, registry: Registry, memory: bool) -> _format.Description:
    learner = registry.learner
    is_learner = getattr(value, "registry", None) is learner
    if learner is not None and is_learner:
        return entry("learner", recipe=recipe(learner, memory=memory))
    if isinstance(value, Demonstrations):
        is_kept = memory and not isinstance(value, LeftOut)
        return entry("demonstrations", episodes=Describer().describe(episode_fields(value)) if is_kept else None)
    if dataclasses.is_dataclass(value) and type(value) is registry.construction.config_class:
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return entry("config", **{name: _setting(getattr(value, name)) for name in fields})
    made = [registry.networks[name] for name, factory in registry.factories.items() if factory is value]
    return _factory(made) if made and value is not None else Describer().describe(value)


def _setting(value: Any) -> _format.Description:
    return _or_unknown(lambda: Describer().describe(value), value)


def _factory(networks: list[Any]) -> _format.Entry:
    """From the networks that it made. Calling it once more could be slow, or have effects."""
    for sequential_inputs in (True, False):
        first, *others = (Describer(sequential_inputs=sequential_inputs).describe(each) for each in networks)
        if all(other == first for other in others):
            return entry("factory", makes=first)
    raise Undescribable("factory that makes different networks")
