"""Makes values of what a flag or a file says. Text is parsed and never run, and builds only what a checkpoint could."""

import ast
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

from rlphase import phase
from rlphase._habits import advice_on
from rlphase._storage._schema import Refusal
from rlphase.checkpoints._allowed import class_names, find_class
from rlphase.checkpoints._rebuild import rebuild

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_PHASES = {"TRAIN": phase.TRAIN, "EVAL": phase.EVAL, "EXPLORE": phase.EXPLORE}


class Described(NamedTuple):
    """A value from a config.json, as `describe` gave it."""

    description: Any


def is_factory(name: str) -> bool:
    return name.endswith(("torso", "network"))


def names_code(name: str, given: Any) -> bool:
    """Whether an option or an argument is given as `module:name`. Nothing else is ever imported."""
    if not isinstance(given, str) or ":" not in given:
        return False
    return name in ("agent", "env") or ((is_factory(name) or name.endswith("optimizer")) and "(" not in given)


def value_of(name: str, given: Any) -> Any:
    """The value of a setting or an argument. Each call makes a new one, since an optimizer serves only one agent."""
    if names_code(name, given):
        found = imported(given)
        makes_optimizer = name.endswith("optimizer") and (inspect.isclass(found) or inspect.isfunction(found))
        return found() if makes_optimizer else found
    try:
        if isinstance(given, Described):
            description = given.description
            if isinstance(description, dict) and description.get("kind") == "factory":
                return lambda: rebuild(description["arguments"]["makes"])
            return rebuild(description)
        if isinstance(given, dict):
            raise ValueError('Write an object as text, such as "Linear(1.0, 0.05, 10000)", and not as a table.')
        if isinstance(given, list):
            given = f"[{', '.join(map(str, given))}]" if is_factory(name) else tuple(given)
        value = parsed(given) if isinstance(given, str) else given
    except Refusal as refusal:
        raise ValueError(f"{name} {refusal}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {name}: {error}") from None
    if name.endswith("optimizer") and isinstance(value, str | int | float):
        raise ValueError(f"{name} must be like 'Adam(1e-3)', or your own function as module:name; got {given!r}.")
    if is_factory(name) and isinstance(value, str | int | tuple) and not isinstance(value, bool):
        raise ValueError(f"{name} must be like 'MLP((64, 64))', or your own function as module:name; got {given!r}.")
    return (lambda: parsed(given)) if is_factory(name) and not isinstance(value, bool | None) else value


def literal(text: str) -> Any:
    """A number, a flag, None or a collection of them. Any other text stays as it is."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def parsed(text: str) -> Any:
    """`literal`, or the object of a call such as "Adam(Linear(1e-3, 0, 10000), clip_norm=0.5)"."""
    if "(" not in text:
        return literal(text)
    try:
        return _built(ast.parse(" ".join(text.split()), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text!r:.200} is not of the form Name(value, keyword=value).") from None


def _built(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="probe")) if name in _PHASES:
            return _PHASES[name].probe()
        case ast.Call(func=function, args=arguments, keywords=keywords):
            kind = _class_called(ast.unparse(function))
            return kind(*map(_built, arguments), **{str(each.arg): _built(each.value) for each in keywords})
        case ast.List(elts=entries):
            return list(map(_built, entries))
        case ast.Tuple(elts=entries):
            return tuple(map(_built, entries))
        case ast.Name(id=name):
            return _PHASES.get(name) or literal(name)
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    # A dict is refused as well, since Keras takes one for the name of something to import.
    raise ValueError(f"{ast.unparse(node)!r:.200} is no number, string, list or object.")


def _class_called(name: str) -> Any:
    """A listed class, by its name or by the end of its path. rlphase's Adam comes before keras.optimizers.Adam."""
    for path in class_names():
        if f".{path}".endswith(f".{name.removeprefix('tf.')}"):
            return find_class(path)
    advice = advice_on(name, sorted({path.rpartition(".")[2] for path in class_names()}))
    raise ValueError(f"{name!r:.100} is not among the classes that text can name. {advice}")


def module_of(name: str) -> ModuleType:
    """Imports the module of `module:name`, which may also lie in the current folder."""
    module = name.partition(":")[0].removesuffix(".py")
    if sys.path[0] != os.getcwd():
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(module)


def imported(name: str) -> Any:
    module = module_of(name)
    member = name.partition(":")[2]
    if not hasattr(module, member):
        advice = advice_on(member, [each for each in vars(module) if not each.startswith("_")])
        raise ValueError(f"The module {module.__name__} has no {member!r}. {advice}")
    return getattr(module, member)
