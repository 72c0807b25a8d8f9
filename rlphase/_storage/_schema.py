"""Holds what a file says against what is expected of it."""

import contextlib
import functools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase._storage._archive import PathLike

RowType: TypeAlias = tuple[tuple[int, ...], Any]
"""The shape and the dtype of one row of an array."""


class Refusal(ValueError):
    """Why a file cannot be used, and the fix. The text follows the file's name."""


class Damage(Refusal):
    def __init__(self, fault: str) -> None:
        super().__init__(f"is damaged: {fault}. Use another copy.")


@contextlib.contextmanager
def errors_naming(path: PathLike) -> Iterator[None]:
    """Whatever a file's content makes go wrong inside the block leaves it as a ValueError that names the file."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{str(path)!r} {refusal}") from refusal.__cause__
    except Warning:
        raise
    except Exception as error:
        raise ValueError(f"{str(path)!r} {Damage(f'reading it gave {error!r:.500}')}") from error


def check_same(saved: Mapping[str, Any], own: Mapping[str, Any], fix: str) -> None:
    for key in {**own, **saved}:
        if saved.get(key) != own.get(key):
            raise mismatch(key if key in own else f"{key!r:.100}", saved.get(key), own.get(key), fix)


def mismatch(what: str, saved: Any, own: Any, fix: str) -> Refusal:
    return Refusal(
        f"belongs to another kind of agent, so nothing was restored. For {what}, it has {saved!r:.2000} and this "
        f"agent has {own!r:.2000}. {fix}"
    )


def check_rows(what: str, arrays: Sequence[Any], rows: int, expected: Sequence[RowType]) -> None:
    """Requires an array of `rows` rows for each expected type."""
    check_schema(arrays, list[np.ndarray], what)
    found = [f"{array.dtype.name}{list(array.shape)}" for array in arrays]
    own = [f"{np.dtype(dtype).name}{[rows, *shape]}" for shape, dtype in expected]
    if found != own:
        raise mismatch(what, found, own, "Build the agent as it was built then, or pass weights_only=True.")


def check_shaped_like(what: str, saved: Any, own: Any) -> None:
    """Requires the arrays in a saved nest to have the shapes and dtypes of those in the agent's own."""

    def arrays(nest: Any) -> list[np.ndarray]:
        return [leaf for leaf in tf.nest.flatten(nest) if isinstance(leaf, np.ndarray)]

    check_rows(what, [array[None] for array in arrays(saved)], 1, [(like.shape, like.dtype) for like in arrays(own)])


def check_schema(value: Any, annotation: Any, where: str) -> None:
    """Requires a value to be what an annotation of `_format` says. Keys that it does not name are let through."""
    if typing.get_origin(annotation) is typing.NotRequired:
        (annotation,) = typing.get_args(annotation)
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        # The one alternative that the outer type picks can say where the fault lies.
        annotation = next((each for each in arguments if _has_outer_type(value, each)), arguments[0])
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
    if not _has_outer_type(value, annotation):
        raise Damage(f"{where} cannot be {value!r:.100}")
    if typing.is_typeddict(annotation):
        for key, hint in _hints(annotation).items():
            if key in value:
                check_schema(value[key], hint, f"{where}[{key!r}]")
            elif key in annotation.__required_keys__:
                raise Damage(f"{where} lacks {key!r}")
    elif origin is dict:
        for key, entry in value.items():
            check_schema(entry, arguments[1], f"{where}[{key!r:.100}]")
    elif origin in (list, tuple):
        for index, entry in enumerate(value):
            check_schema(entry, arguments[index if origin is tuple else 0], f"{where}[{index}]")


def _has_outer_type(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Any:
        return True
    if origin is Annotated:
        return type(value) is int and value in arguments[1]
    if origin is tuple:
        return isinstance(value, list | tuple) and len(value) == len(arguments)
    if typing.is_typeddict(annotation):
        return isinstance(value, dict)
    if annotation is float:
        return type(value) is float or (type(value) is int and abs(value) < 2**63)
    return isinstance(value, origin or annotation)


@functools.cache
def _hints(annotation: Any) -> dict[str, Any]:
    return typing.get_type_hints(annotation, include_extras=True)
