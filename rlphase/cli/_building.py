"""Makes the env and the agent of a plan."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

import rlphase
from rlphase import _defaults, _keras_compat
from rlphase._checks import check_count
from rlphase._habits import advice_on
from rlphase._keras_compat import under_policy
from rlphase.checkpoints._describe import layer_arguments
from rlphase.cli._options import AGENTS, OPTIONS
from rlphase.cli._plan import Plan
from rlphase.cli._values import Described, imported, module_of, names_code, value_of
from rlphase.core._agent import Agent
from rlphase.envs._checks import space_of
from rlphase.networks import MLP

_SUPPLIED = ("self", "observation_space", "action_space", "config", "seed")
"""The arguments of an agent that are no flags."""


def make_env(plan: Plan, count: int = 1, **more: Any) -> Any:
    """One env, or a vector env of several. `more` are further arguments of each."""
    name = plan.option("env")
    if not isinstance(name, str):
        raise ValueError("Name the env: a Gymnasium id such as --env CartPole-v1, or your own as --env module:name.")
    given = plan.option("env_args")
    arguments = {key: value_of("env_args", x) if isinstance(x, Described) else x for key, x in given.items()} | more
    of_vector = {key: arguments.pop(key) for key in ("vectorization_mode", "vector_kwargs") if key in arguments}
    make = None
    if names_code("env", name):
        module_of(name)  # As in Gymnasium, the name may also be an id that the module registers.
        member = name.partition(":")[2]
        make = imported(name) if member.isidentifier() and member not in gym.registry else None
        name = member
    if make is None and of_vector and count > 1:
        return gym.make_vec(name, count, **of_vector, **arguments)
    make = functools.partial(make or functools.partial(gym.make, name), **arguments)
    env = make()
    is_count_recorded = plan.record is not None and "envs" not in plan.flags
    if count == 1 or (is_count_recorded and not isinstance(env, gym.Env)):  # The function made them all before, too.
        return env
    if not isinstance(env, gym.Env):
        raise ValueError(f"--envs needs a single Gymnasium env, but {name} gives a {type(env).__name__}. Leave it out.")
    return gym.vector.SyncVectorEnv([lambda: env, *[make] * (count - 1)])


def agent_class(name: Any) -> Any:
    if names_code("agent", name):
        kind = imported(name)
        if not (isinstance(kind, type) and issubclass(kind, Agent)):
            raise TypeError(f"{name} must be a subclass of rlphase.Agent, got {kind!r}.")
        return kind
    spelled = str(name).lower().replace("_", "-")
    for short, exported in AGENTS.items():
        if spelled in (short, exported.lower()):
            return getattr(rlphase, exported)
    if name is None:
        raise ValueError(f"Name the agent, as in: rlphase train dqn CartPole-v1. The choices are: {', '.join(AGENTS)}.")
    raise ValueError(f"There is no agent {name!r:.100} to train here. {advice_on(spelled, AGENTS)}")


def arguments_of(kind: Any) -> list[str]:
    """The names of a constructor's arguments that are flags, with those that it passes on to its bases."""
    return [name for name in _parameters(kind) if name not in _SUPPLIED]


def _parameters(kind: Any) -> list[str]:
    names: list[str] = []
    for base in kind.__mro__:
        parameters = inspect.signature(base.__init__).parameters.values()
        names += [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if not any(each.kind == each.VAR_KEYWORD for each in parameters):
            break
    return list(dict.fromkeys(names))


def settings_among(given: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """The values of those that are settings of an agent's config, or arguments of its constructor."""
    types = {field.name: field.type for field in dataclasses.fields(kind.config_class) if field.init}
    types |= dict.fromkeys(arguments_of(kind))
    return {name: _typed(name, value, types[name]) for name, value in given.items() if name in types}


def _typed(name: str, given: Any, annotation: Any) -> Any:
    if annotation in (str, "str") and isinstance(given, str):
        return given
    return whole(name, given) if annotation in (int, int | None, "int") else value_of(name, given)


def whole(name: str, given: Any) -> Any:
    """The value of a count, which may be written like 1e6."""
    value = value_of(name, given)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_names(plan: Plan, kind: Any, options: Mapping[str, Any] = OPTIONS) -> None:
    """Refuses a name that is no option, no setting and no argument, and suggests the nearest."""
    known = [*(field.name for field in dataclasses.fields(kind.config_class)), *arguments_of(kind), *options]
    for name in plan.given:
        if name not in known:
            place = "" if name in plan.flags else f"In {str(plan.file)!r}: "
            raise ValueError(f"{place}{kind.__name__} has no setting {name!r:.100}. {advice_on(name, known)}")


def constructor_arguments(plan: Plan, kind: Any) -> dict[str, Any]:
    """The keywords that build the plan's agent, but for its seed. The config checks its settings."""
    settings = settings_among(plan.given, kind)
    arguments = {name: settings.pop(name) for name in arguments_of(kind) if name in settings}
    return arguments | ({"config": kind.config_class(**settings)} if settings else {})


def make_agent(plan: Plan, env: Any, seed: int) -> Agent[Any]:
    kind = agent_class(plan.option("agent"))
    spaces = [space_of(env, each) for each in ("observation", "action")]

    def build(**changes: Any) -> Agent[Any]:
        with _as_recorded(plan):
            return kind(*spaces, **constructor_arguments(plan, kind) | changes, seed=seed)

    agent = build()
    own_names = settings_among(dict.fromkeys(OPTIONS), kind)
    if plan.option("widths") is not None and "widths" not in own_names:
        with warnings.catch_warnings(action="ignore"):  # The first agent has given them.
            torso = _default_torso_with(whole("widths", plan.option("widths")), agent)
            agent = build(torso=torso, **_standardizing(plan, kind))
    if plan.option("learning_rate") is not None and "learning_rate" not in own_names:
        agent.registry.set_learning_rate(value_of("learning_rate", plan.option("learning_rate")))
    return agent


def _standardizing(plan: Plan, kind: Any) -> dict[str, Any]:
    """The config under which a given torso gets standardised observations, as the default one does.

    It gives way to a flag or a TOML file, but not to a config.json, which lists every setting, chosen or not.
    """
    if "normalize_observations" in (plan.given if plan.record is None else plan.flags):
        return {}
    changed = dataclasses.replace(plan, given=plan.given | {"normalize_observations": True})
    return {"config": constructor_arguments(changed, kind)["config"]}


@contextlib.contextmanager
def _as_recorded(plan: Plan) -> Iterator[None]:
    """A repeated run is built with the defaults and the dtype policy of the first."""
    if plan.record is None:
        yield
    else:
        with _defaults.as_of(plan.record["defaults"]), under_policy(plan.record["recipe"]["dtype_policy"]):
            yield


def _default_torso_with(widths: Any, agent: Agent[Any]) -> Any:
    """A factory of the MLP that an agent has by default, with its activation and normalisation, but other widths."""
    widths = list(widths) if isinstance(widths, tuple | list) else [widths]
    for width in widths:
        check_count("Each of widths", width)
    if any(agent.registry.factories.values()):
        raise ValueError("widths are those of the default torso, but the run has one of its own. Give only one.")
    layers = _keras_compat.sublayers(next(iter(agent.networks.values())))
    usual = next((layer_arguments(layer) for layer in layers if isinstance(layer, MLP)), {})
    if not usual.get("units") or agent.has_images():
        raise ValueError(
            f"The default torso of this {type(agent).__name__} is no MLP, so it has no widths. See --help for its own "
            "settings, or give --torso."
        )
    return functools.partial(MLP, widths, **{key: usual[key] for key in ("activation", "layer_norm", "dropout")})
