"""Errors and warnings as a terminal should show them."""

import importlib
import os
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from rlphase._text import printable

_PACKAGE = Path(__file__).parents[1]


def import_with_tensorflow(module: str) -> ModuleType:
    """Imports a module that needs TensorFlow, whose banner heeds no log level and would come once for each seed."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3":
        standard_error = os.dup(2)
        try:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow")
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
    return importlib.import_module(module)


def is_users_own(file: str) -> bool:
    """Whether a source file is neither Python's, nor an installed package's, nor rlphase's."""
    path = Path(file).absolute()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_shipped = any(path.is_relative_to(folder) for folder in (sysconfig.get_path("stdlib"), _PACKAGE))
    return path.exists() and not is_installed and not is_shipped


def explained(error: Exception) -> str:
    """An error's message. If it came out of the user's own code, they need the traceback too."""
    if any(is_users_own(frame.filename) for frame in traceback.extract_tb(error.__traceback__)):
        text = "".join(traceback.format_exception(error)).rstrip()
    else:
        speaks_for_itself = isinstance(error, ValueError | TypeError | OSError | ImportError | RuntimeError)
        message = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
        text = "\n".join([message, *getattr(error, "__notes__", ())])
    return "\n".join(map(printable, text.splitlines()))
