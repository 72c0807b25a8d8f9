"""Checks on settings. Each error says what arrived and what would do."""

import importlib
import math
import numbers
import os
from types import ModuleType
from typing import Any


def check_count(name: str, value: Any, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = f" Write {int(value):_}." if isinstance(value, float) and value.is_integer() else ""
        raise TypeError(f"{name} must be a whole number, got {value!r}.{hint}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> None:
    """Requires a finite number from `low` to `high`; with `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or not low <= number <= high or (above and number == low):
        limits = ["finite"]
        if low > -math.inf:
            limits.append(f"above {low:g}" if above else f"at least {low:g}")
        if high < math.inf:
            limits.append(f"at most {high:g}")
        raise ValueError(f"{name} must be {' and '.join(limits)}, got {value}.")


def check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {value!r}.")


def check_fits_in_memory(what: str, size: int, fix: str) -> None:
    """Refuses an allocation up front, since the system would grant it and kill the process later."""
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory:
        raise ValueError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and this machine has {memory / 2**30:,.1f} GiB. {fix}"
        )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from rlphase's `{extra}` extra. "
            f'In the rlphase checkout, run: pip install ".[{extra}]"'
        ) from error
