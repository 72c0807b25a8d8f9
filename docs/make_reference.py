"""Writes reference.md from the docstrings that `help()` shows. Run it after changing a public name or a setting."""

import collections
import dataclasses
import inspect
from pathlib import Path

import rlphase
from rlphase._settings import Setting, settings_of

MODULES = [rlphase, *(each for name in rlphase.__all__ if inspect.ismodule(each := getattr(rlphase, name)))]
AGENTS = {getattr(rlphase, name): name.removesuffix("Config") for name in rlphase.__all__ if name.endswith("Config")}
"""The name of each agent, by its config class."""
WITH_METHODS = ("Agent", "DQN", "CategoricalDQN", "PPO", "SAC", "TD3", "GAIL", "AIRL", "Demonstrations")
TYPES = {
    "AnyOptimizer": "The type of an argument that takes one of rlphase's optimizers, or one of Keras'.",
    "Factory": "The type of a function that makes a new network each time it is called.",
    "Rate": "The type of a setting that takes a number or a schedule.",
}
OPENING = """# Reference

This page lists every public name and setting. They are kept in every later release, and everything else is private.
`help()` on a name, as in `help(rlphase.DQN)`, describes each of its arguments.

## Settings

Each agent has a config class: {configs}.
Pass one as `config=rlphase.DQNConfig(discount=0.9)`. Learning rates, `epsilon`, `clip`, `entropy_weight` and the like
take a number or a [schedule](optimizers.md#rates-and-schedules).

An agent has the settings under every heading that names it. The brackets give the default, and then the agents that
have another.
"""


def section(title: str, entries: list[str]) -> str:
    return "\n".join([f"### {title}", "", *(f"- {entry}" for entry in entries), ""])


def default_of(name: str, configs: list[type]) -> str:
    """The most common default of a setting among the configs, and then those of the agents that differ."""
    agents_by_default = collections.defaultdict(list)
    for config in configs:
        (setting,) = (each for each in settings_of(config) if each.name == name)
        agents_by_default[setting.default].append(AGENTS[config])
    usual, *others = sorted(agents_by_default, key=lambda default: -len(agents_by_default[default]))
    return "; ".join([usual, *(f"{', '.join(agents_by_default[default])}: {default}" for default in others)])


def settings_under(base: type, inherited: list[Setting]) -> list[str]:
    """A section with the settings that a config class adds or describes anew, and then those of its subclasses."""
    configs = [config for config in AGENTS if issubclass(config, base)]
    if not configs:
        return []
    known = {(each.name, each.description) for each in inherited}
    entries = [
        f"`{each.name}` ({default_of(each.name, configs)}): {each.description}"
        for each in settings_of(base)
        if (each.name, each.description) not in known
    ]
    title = ", ".join(AGENTS[config] for config in configs) if inherited else "Every agent"
    sections = [section(title, entries)] if entries else []
    for subclass in sorted(base.__subclasses__(), key=lambda each: (each.__module__, each.__name__)):
        sections += settings_under(subclass, settings_of(base))
    return sections


def arguments(value: object) -> str:
    """The parameters of one of rlphase's functions or constructors, in brackets; empty for anything else."""
    if inspect.isclass(value) and not issubclass(value, tuple):
        value = None if issubclass(value, rlphase.parts.Config) else value.__init__
    if not callable(value) or not getattr(value, "__module__", "").startswith("rlphase"):
        return ""
    shown = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in shown):
            shown.append("*")
        if each.name not in ("self", "args", "kwargs") and not each.name.startswith("_"):
            shown.append({each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name)
    return f"({', '.join(shown)})" if shown or value.__name__ != "__init__" else ""


def entry(name: str, value: object) -> str:
    if isinstance(value, rlphase.PhaseContext):
        return f"`{name}`: A [phase](phases.md)."
    if name in TYPES:
        return f"`{name}`: {TYPES[name]}"
    if name == "config_class":
        return f"`{name}`: The class of the agent's config."
    summary = (inspect.getdoc(value) or "").split("\n\n")[0]
    return f"`{name}{arguments(value)}`: {' '.join(summary.split())}"


def names_in(module: object) -> str:
    """The names of a module, but for the agents' configs, which the settings cover."""
    entries = []
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if module is not rlphase and name in rlphase.__all__:
            entries.append(f"`{name}`: Also in `rlphase`.")
        elif not inspect.ismodule(value) and value not in list(AGENTS):
            entries.append(entry(name, value))
    return section(f"`{module.__name__}`", entries)


def methods_of(kind: type) -> str:
    """The methods and attributes that a class adds to its public base class."""
    base = next((each for each in kind.__mro__[1:] if each.__name__ in rlphase.__all__), object)
    entries = [entry(name, getattr(kind, name)) for name in dir(kind) if name[0] != "_" and not hasattr(base, name)]
    return section(f"`{kind.__name__}`", entries)


def page() -> str:
    assert all(len(settings_of(config)) == len(dataclasses.fields(config)) for config in AGENTS)
    sections = [OPENING.format(configs=", ".join(f"`{config.__name__}`" for config in AGENTS))]
    sections += settings_under(rlphase.parts.Config, [])
    sections += ["## Names\n", *map(names_in, MODULES)]
    sections += ["## Methods and attributes\n", *(methods_of(getattr(rlphase, name)) for name in WITH_METHODS)]
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
