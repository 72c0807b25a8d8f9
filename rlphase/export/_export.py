"""Writes a policy for a runtime that has no rlphase, in place of an earlier export and of nothing else."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from rlphase._storage._archive import PathLike, as_path, replacing
from rlphase.acting._actor import Actor
from rlphase.export import _saved_model
from rlphase.export._converters import to_litert, to_onnx
from rlphase.export._signature import Signature

_FORMAT_OF_SUFFIX = {".tflite": "litert", ".onnx": "onnx"}
_MARKS = (b"TFL3", b"tf2onnx")
"""One of these follows the first four bytes of an exported file."""


def export(actor: Actor, path: PathLike, format: str) -> None:
    if format == "saved_model":
        if meant := _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower()):
            warnings.warn(
                f"{str(path)!r} becomes a SavedModel's folder. For a file, pass format={meant!r}.", stacklevel=3
            )
        _export_folder(actor, path)
    elif format in ("litert", "onnx"):
        _export_file(actor, path, format)
    else:
        raise ValueError(f'format must be "saved_model", "litert" or "onnx", got {format!r}.')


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
    if format == "litert":
        signature = Signature(actor, for_litert=True)
        content = to_litert(signature.function.get_concrete_function(), actor.variables)
    else:
        signature = Signature(actor)
        content = to_onnx(signature.function, signature.inputs)
    with replacing(file) as new:
        new.write(content)


def _export_folder(actor: Actor, path: PathLike) -> None:
    folder = as_path(path)
    if folder.is_file():
        raise NotADirectoryError(f"Cannot export to {str(path)!r}: it is a file. Choose a folder for a SavedModel.")
    with _explained(path):
        if _is_url(path):  # Only TensorFlow reaches such a file system, which may have no way to rename.
            _saved_model.save(actor, os.fspath(path))
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Files can be renamed only within one file system, and a folder may be the root of another.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder if folder.is_dir() else folder.parent) as work:
            new, old = Path(work, "new"), Path(work, "old")
            _saved_model.save(actor, str(new))
            if folder.is_dir():
                _swap(folder, new, old)
            else:
                new.rename(folder)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """Moves the export in `folder` to `old`, and the one in `new` to `folder`; or, after any error, neither."""
    leaving, coming = _saved_model.exported_files(folder), _saved_model.exported_files(new)
    for name in coming:
        if name not in leaving and (folder / name).exists():
            raise _in_the_way(folder / name)
    # The graph leaves first and comes last, so that it never lies beside another export's weights.
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in reversed(coming)]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_move_back, source, target)
            os.replace(source, target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        os.replace(target, source)


def _in_the_way(file: Path) -> FileExistsError:
    return FileExistsError(
        f"Exporting would overwrite {str(file)!r}, which is not from an earlier export, or is damaged. "
        "Remove it, or choose another path."
    )


@contextlib.contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    """Adds the fix to the errors of the file system."""
    failure, fix = f"Cannot export to {str(path)!r}", "Choose a folder that can be written and has room."
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(f"{failure}: {error.message}. {fix}") from error
    except OSError as error:
        if error.errno is None:  # It is not the system's, and has its own fix.
            raise
        raise OSError(error.errno, f"{failure}: {error.strerror}. {fix}") from error
