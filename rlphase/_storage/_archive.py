"""The file format of checkpoints and demonstrations: JSON and raw arrays under one checksum.

docs/formats.md specifies it.
"""

import contextlib
import json
import math
import os
import re
import struct
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import tensorflow as tf

MAGIC = b"\x89rlphase"
PARTIAL = ".partial"
_PREFIX = struct.Struct("<8sQQ")  # magic, length of the file, length of the header
_CHECKSUM = struct.Struct("<I")
_CHUNK = 2**22
_LONGEST_HEADER = 2**30
_PLAIN_DTYPE = re.compile(r"[<|][biufcmMSU]\d{1,6}(\[\w+\])?")
_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
_NAMES_OF_BFLOAT16 = ("bfloat16", "<V2", "|V2")
"""NumPy has no code for it. The first release wrote it as two raw bytes."""

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A user's path, with `~` expanded."""
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write {str(path)!r}: {error.strerror}. Any earlier file there is untouched. "
            "Choose a file name in a folder that can be written and has room.",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(path: PathLike, kind: str, version: int, content: Any) -> None:
    """Writes a nest of JSON values and arrays. The arrays stream from where they are, uncopied."""
    arrays: list[Any] = []
    size = 0

    def to_json(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.generic):
            return value.item()
        is_bfloat16 = value.dtype == _BFLOAT16
        array = np.asarray(value, value.dtype if is_bfloat16 else value.dtype.newbyteorder("<"), order="C")
        arrays.append(array.reshape(-1).view(np.uint8))
        size += array.nbytes
        dtype = "bfloat16" if is_bfloat16 else array.dtype.str
        return {"$array": size - array.nbytes, "dtype": dtype, "shape": array.shape}

    header = json.dumps({"kind": kind, "version": version, "content": content}, default=to_json).encode()
    prefix = _PREFIX.pack(MAGIC, _PREFIX.size + len(header) + size + _CHECKSUM.size, len(header))
    checksum = 0
    with replacing(as_path(path)) as file:
        for piece in (prefix, header, *arrays):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_CHECKSUM.pack(checksum))


def read(path: PathLike, kind: str, version: int) -> Any:
    """Checks a whole file, and returns its content. Arrays are read-only views of the file: copy them."""
    return read_with_version(path, kind, version)[1]


def read_with_version(path: PathLike, kind: str, version: int) -> tuple[int, Any]:
    """Like `read`, but first gives the file's format version, which is at most `version`."""
    name = repr(os.fspath(path))
    with open(as_path(path), "rb") as file:
        prefix = file.read(_PREFIX.size)
        size = os.fstat(file.fileno()).st_size
        if not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise ValueError(f"{name} is no rlphase {kind} file, or its first bytes are damaged. Check the path.")
        if len(prefix) < _PREFIX.size or size < _PREFIX.unpack(prefix)[1]:
            raise ValueError(f"{name} is cut off or damaged: it ends early, at {size:,} bytes. Use another copy.")
        checksum = zlib.crc32(prefix)
        for left in range(size - _PREFIX.size - _CHECKSUM.size, 0, -_CHUNK):
            checksum = zlib.crc32(file.read(min(left, _CHUNK)), checksum)
        if file.read() != _CHECKSUM.pack(checksum):
            raise ValueError(f"{name} is damaged: its checksum does not match. Use another copy.")
        data = np.memmap(file, np.uint8, "r")
    try:
        header = _header(data, _PREFIX.unpack(prefix)[2])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: its header cannot be read ({error!r:.300}). Use another copy.") from None
    if header["kind"] != kind:
        raise ValueError(f"{name} is a {header['kind']!r:.50} file, not a {kind} file. Check the path.")
    if header["version"] > version:
        raise ValueError(
            f"{name} has format version {header['version']}, which is newer than the {version} that this "
            "rlphase reads. Upgrade rlphase."
        )
    return header["version"], header["content"]


def _header(data: np.ndarray, length: int) -> dict[str, Any]:
    """The header of a whole file, with views in place of its arrays."""
    start = _PREFIX.size + length
    body = data[start : -_CHECKSUM.size]
    if length > _LONGEST_HEADER or start > len(data) - _CHECKSUM.size:
        raise ValueError(f"it claims {length:,} bytes")
    unclaimed = len(body)

    def resolve(entry: dict[str, Any]) -> Any:
        nonlocal unclaimed
        if "$array" not in entry:
            return entry
        array = _array(body, entry["$array"], entry["dtype"], entry["shape"])
        unclaimed -= array.nbytes
        if unclaimed < 0:  # Else a small file could pass for a large one, by naming the same bytes many times.
            raise ValueError("its arrays are larger than the file")
        return array

    header = json.loads(data[_PREFIX.size : start].tobytes(), object_hook=resolve)
    if not isinstance(header, dict) or not header.keys() >= {"kind", "version", "content"}:
        raise ValueError("it lacks a kind, a version or a content")
    if not isinstance(header["kind"], str) or type(header["version"]) is not int or header["version"] < 1:
        raise ValueError("its kind or its version is invalid")
    return header


def _array(body: np.ndarray, offset: int, dtype: str, shape: list[int]) -> np.ndarray:
    if not isinstance(shape, list) or not all(type(number) is int and number >= 0 for number in (offset, *shape)):
        raise ValueError("an array's offset or shape is invalid")
    if not isinstance(dtype, str) or not (dtype in _NAMES_OF_BFLOAT16 or _PLAIN_DTYPE.fullmatch(dtype)):
        raise ValueError("an array's dtype is invalid")
    kind = _BFLOAT16 if dtype in _NAMES_OF_BFLOAT16 else np.dtype(dtype)
    return np.frombuffer(body, kind, math.prod(shape), offset).reshape(shape)
