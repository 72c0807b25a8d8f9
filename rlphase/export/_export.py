"""Writes a policy for a runtime that has no rlphase. It replaces an earlier export, and never any other file."""

import contextlib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from rlphase import _keras_compat
from rlphase._storage._archive import PathLike, as_path, replacing
from rlphase.acting._actor import Actor
from rlphase.export import _saved_model
from rlphase.export._converters import to_litert, to_onnx
from rlphase.export._signature import Signature

_FORMAT_OF_SUFFIX = {".tflite": "litert", ".onnx": "onnx"}
_MARKS = (b"TFL3", b"tf2onnx")
"""One of these follows the first four bytes of an exported file."""


def export(actor: Actor, path: PathLike, format: str) -> None:
    """The work of `Agent.export`."""
    if format not in ("saved_model", "litert", "onnx"):
        raise ValueError(f'format must be "saved_model", "litert" or "onnx", got {format!r}.')
    if format == "saved_model" and (meant := _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower())):
        warnings.warn(f"{str(path)!r} becomes a SavedModel's folder. For a file, pass format={meant!r}.", stacklevel=3)
    actor.preprocessor.watch.check_export()
    # LiteRT has no ops for the loop of an RNN that runs over a window inside one observation.
    portable_rnns = _keras_compat.unrolled if format == "litert" else _keras_compat.without_cudnn
    with _keras_compat.lock, _root_logger_kept(), contextlib.ExitStack() as stack:
        for network in actor.policy.acting_networks:
            stack.enter_context(portable_rnns(network))
        if format == "saved_model":
            _export_folder(actor, path)
        else:
            _export_file(actor, path, format)


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """TensorFlow's logging gives the root logger a handler if it has none, which would void a later `basicConfig`."""
    stand_in = logging.NullHandler()
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


def _is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def _export_file(actor: Actor, path: PathLike, format: str) -> None:
    file = as_path(path)
    if _is_url(path):
        raise ValueError(f"The format {format!r} needs a local path, got {path!r}. Export to a file, and copy that.")
    if file.is_dir():
        raise IsADirectoryError(f"{str(file)!r} is a folder, but the format {format!r} is one file. Give its name.")
    if file.exists():
        with open(file, "rb") as existing:
            start = existing.read(16)
        if start and not start[4:].startswith(_MARKS):
            raise _in_the_way(file)
    signature = Signature(actor, for_litert=format == "litert")
    if format == "litert":
        content = to_litert(signature.function.get_concrete_function(), actor.variables)
    else:
        content = to_onnx(signature.function, signature.inputs)
    with replacing(file) as new:
        new.write(content)


def _export_folder(actor: Actor, path: PathLike) -> None:
    """Writes the SavedModel aside and then moves its files in, so that a failure to write spares an earlier one."""
    folder = as_path(path)
    if folder.is_file():
        raise NotADirectoryError(f"Cannot export to {str(path)!r}: it is a file. Choose a folder for a SavedModel.")
    with _explained(path):
        if _is_url(path):  # Only TensorFlow reaches such a file system, which may have no way to rename.
            _saved_model.save(actor, os.fspath(path))
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Files can be renamed only within one file system, and a folder may be the root of another.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder if folder.is_dir() else folder.parent) as new:
            _saved_model.save(actor, new)
            files = [file for file in Path(new).rglob("*") if file.is_file()]
            files.sort(key=lambda file: file.name == _saved_model.GRAPH)  # Last, since it marks a model as whole.
            targets = [folder / file.relative_to(new) for file in files]
            if foreign := set(filter(Path.exists, targets)) - _saved_model.exported_files(folder):
                raise _in_the_way(min(foreign))
            for file, target in zip(files, targets):
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(file, target)


def _in_the_way(file: Path) -> FileExistsError:
    return FileExistsError(
        f"Exporting would overwrite {str(file)!r}, which is not from an earlier export, or is damaged. "
        "Remove it, or choose another path."
    )


@contextlib.contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    """Adds the fix to the errors of the file system."""
    failure = f"Cannot export to {str(path)!r}"
    fix = "Choose a folder that can be written and has room."
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(f"{failure}: {error.message}. {fix}") from error
    except OSError as error:
        if error.errno is None:  # It is not the system's, and has its own fix.
            raise
        raise OSError(error.errno, f"{failure}: {error.strerror}. {fix}") from error
