"""The file format of checkpoints and demonstrations: JSON and raw arrays under one checksum.

docs/formats.md specifies it.
"""

import contextlib
import json
import math
import os
import struct
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

MAGIC = b"\x89rlphase"
PARTIAL = ".partial"
_PREFIX = struct.Struct("<8sQQ")  # magic, length of the file, length of the header
_CHECKSUM = struct.Struct("<I")
_CHUNK = 2**22

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Every path that a user gives comes through here."""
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

    def describe(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.generic):
            return value.item()
        array = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
        arrays.append(array.reshape(-1).view(np.uint8))
        size += array.nbytes
        return {"$array": size - array.nbytes, "dtype": array.dtype.str, "shape": array.shape}

    header = json.dumps({"kind": kind, "version": version, "content": content}, default=describe).encode()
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
    """The file's version, which is at most `version`, and its content."""
    name = repr(os.fspath(path))
    with open(as_path(path), "rb") as file:
        prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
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
    start = _PREFIX.size + _PREFIX.unpack(prefix)[2]

    def resolve(entry: dict[str, Any]) -> Any:
        if "$array" not in entry:
            return entry
        dtype, offset = np.dtype(entry["dtype"]), start + entry["$array"]
        return np.frombuffer(data, dtype, math.prod(entry["shape"]), offset).reshape(entry["shape"])

    header = json.loads(data[_PREFIX.size : start].tobytes(), object_hook=resolve)
    if header["kind"] != kind:
        raise ValueError(f"{name} is a {header['kind']} file, not a {kind} file. Check the path.")
    if header["version"] > version:
        raise ValueError(
            f"{name} has format version {header['version']}, which is newer than the {version} that this "
            "rlphase reads. Upgrade rlphase."
        )
    return header["version"], header["content"]
