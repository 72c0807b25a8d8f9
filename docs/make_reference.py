"""Writes reference.md from the docstrings that `help()` shows. Run it after changing a public name or a setting."""

import dataclasses
import inspect
from pathlib import Path

import rlphase
from rlphase._settings import settings_of

MODULES = [rlphase, *(each for name in rlphase.__all__ if inspect.ismodule(each := getattr(rlphase, name)))]
CONFIGS = [getattr(rlphase, name) for name in rlphase.__all__ if name.endswith("Config")]
WITH_METHODS = ("Agent", "DQN", "CategoricalDQN", "PPO", "SAC", "TD3", "GAIL", "AIRL", "Demonstrations")
TYPES = {
    "AnyOptimizer": "The type of an argument that takes one of rlphase's optimizers, or one of Keras'.",
    "Factory": "The type of a function that makes a new network each time it is called.",
    "Rate": "The type of a setting that takes a number or a schedule.",
}
OPENING = """# Reference

Every public name and setting. These are kept in every later release; everything else is private. `help()` on a name
describes each argument:

```python
import rlphase

help(rlphase.DQN)
help(rlphase.DQNConfig)
```
"""
ABOUT_SETTINGS = """## Settings

Pass them as `config=rlphase.DQNConfig(discount=0.9)`. Learning rates, `epsilon`, `clip`, `entropy_weight` and the like
take a number or a [schedule](optimizers.md#rates-and-schedules). Each table leaves out the settings of every agent.
"""


def table(title: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return "\n".join([title, "", f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {x} |" for x in lines[1:]), ""])


def arguments(value: object) -> str:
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
    return f"`({', '.join(shown)})`" if shown or value.__name__ != "__init__" else ""


def row(name: str, value: object) -> tuple[str, str, str]:
    if isinstance(value, rlphase.PhaseContext):
        return f"`{name}`", "", "A [phase](phases.md)."
    if name in TYPES:
        return f"`{name}`", "", TYPES[name]
    summary = (inspect.getdoc(value) or "").split("\n\n")[0]
    return f"`{name}`", arguments(value), " ".join(summary.split())


def names_in(module: object) -> str:
    values = {name: getattr(module, name) for name in module.__all__}
    rows = [row(name, value) for name, value in sorted(values.items()) if not inspect.ismodule(value)]
    return table(f"### `{module.__name__}`", ("name", "arguments", ""), rows)


def methods_of(kind: type) -> str:
    """Those that it adds to its public base class."""
    base = next((each for each in kind.__mro__[1:] if each.__name__ in rlphase.__all__), object)
    rows = [row(name, getattr(kind, name)) for name in dir(kind) if name[0] != "_" and not hasattr(base, name)]
    return table(f"### `{kind.__name__}`", ("name", "arguments", ""), rows)


def settings_in(config: type, known: type | None) -> str:
    """Those that `known` lacks, or has with another default."""
    skipped = settings_of(known) if known else []
    rows = [(f"`{each.name}`", each.default, each.description) for each in settings_of(config) if each not in skipped]
    title = f"### `{config.__name__}`" if known else "### Every agent"
    if known in CONFIGS:
        title += f"\n\nThose of `{known.__name__}`, and:"
    return table(title, ("setting", "default", ""), rows)


def page() -> str:
    assert all(len(settings_of(config)) == len(dataclasses.fields(config)) for config in CONFIGS)
    bases = {config: config.__base__ if config.__base__ in CONFIGS else rlphase.parts.Config for config in CONFIGS}
    sections = [OPENING, ABOUT_SETTINGS, settings_in(rlphase.parts.Config, None)]
    sections += [settings_in(config, base) for config, base in bases.items()]
    sections += ["## Names\n", *map(names_in, MODULES)]
    sections += ["## Methods and attributes\n"]
    sections += [methods_of(getattr(rlphase, name)) for name in WITH_METHODS if name in rlphase.__all__]
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
