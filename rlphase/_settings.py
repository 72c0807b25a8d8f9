"""Puts the line under each setting of a config into its `help()`."""

import ast
import functools
import inspect
import itertools
import sys
import textwrap
from typing import NamedTuple

from rlphase._defaults import UnlessImages


class Setting(NamedTuple):
    name: str
    default: str
    description: str


def settings_of(config: type) -> list[Setting]:
    """The described settings of a config class, from the most particular to those that every agent has."""
    descriptions: dict[str, str] = {}
    for kind in config.__mro__:
        own = _descriptions_in(kind.__module__).get(kind.__qualname__, {})
        descriptions |= {name: text for name, text in own.items() if name not in descriptions}
    return [Setting(name, _shown(getattr(config, name, "required")), text) for name, text in descriptions.items()]


def with_settings(config: type) -> str:
    """The docstring of a config class, followed by its settings."""
    entries = [f"{name}: {description} Default: {default}." for name, default, description in settings_of(config)]
    lines = [textwrap.fill(entry, 100, initial_indent="    ", subsequent_indent="        ") for entry in entries]
    return "\n".join([inspect.cleandoc(config.__doc__ or ""), "", "Attributes:", *lines])


def _shown(default: object) -> str:
    if isinstance(default, UnlessImages):
        return f"{default:,}, or {default.for_images:,} for images"
    if inspect.isfunction(default):
        return default.__name__
    if isinstance(default, str):
        return f'"{default}"'
    return f"{default:,}" if type(default) is int else repr(default)


@functools.cache
def _descriptions_in(module: str) -> dict[str, dict[str, str]]:
    """By class and attribute, the strings that follow the attributes. Python itself throws them away."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError):  # It has no source file.
        return {}
    return {kind.name: _descriptions_of(kind) for kind in tree.body if isinstance(kind, ast.ClassDef)}


def _descriptions_of(kind: ast.ClassDef) -> dict[str, str]:
    descriptions = {}
    for pair in itertools.pairwise(kind.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                descriptions[name] = " ".join(text.split())
    return descriptions
