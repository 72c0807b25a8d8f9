"""The connection to Ray, and what its cluster has room for."""

import contextlib
import importlib
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

from rlphase._checks import import_extra

Resources: TypeAlias = Mapping[str, float]
"""Amounts by Ray's names for them, such as "CPU" and "GPU"."""

_PRIVATE_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_FLAGS_TO_TURN_OFF = (
    "ENABLE_RAY_CLUSTER",  # With it, Ray swaps 127.0.0.1 for the machine's outward address.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV",  # With it, under `uv run` Ray copies the current folder, checkpoints and all.
)
"""Ray has read these from the environment when it was imported, so they have to be set on its module."""


class _Connection:
    """Counts the blocks that use Ray, since a private Ray must last until the last of them ends."""

    def __init__(self) -> None:
        self._users = 0
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Any]:
        """Gives the module `ray`, connected to the cluster that the user has joined, or else to a private one."""
        ray = import_extra("ray", "ray")
        if not ray.is_initialized():
            self._cleanup.enter_context(_private_ray(ray))
        self._users += 1
        try:
            yield ray
        finally:
            self._users -= 1
            if not self._users:
                self._cleanup.close()


connected = _Connection()


@contextlib.contextmanager
def _private_ray(ray: Any) -> Iterator[None]:
    """Runs Ray on this machine alone for the length of a block, and then leaves the process as it found it."""
    constants = vars(importlib.import_module("ray._private.ray_constants"))
    flags_before = {name: constants[name] for name in _FLAGS_TO_TURN_OFF if name in constants}
    added_variables = {name: value for name, value in _PRIVATE_ENVIRONMENT.items() if name not in os.environ}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    constants.update(dict.fromkeys(flags_before, False))
    os.environ.update(added_variables)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level="warning",
            # So that the other processes can import whatever this one can.
            runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}},
        )
        yield
    finally:
        ray.shutdown()
        constants.update(flags_before)
        for name in added_variables:
            del os.environ[name]
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own handler there.


class Capacity(NamedTuple):
    """What a cluster has. Ray's public calls tell how much is free in all, but not on which nodes.

    Attributes:
        nodes: the resources of each living node, free or not.
        free: the resources that nothing has reserved.
    """

    nodes: list[Resources]
    free: Resources

    @classmethod
    def of(cls, ray: Any) -> Self:
        return cls([node["Resources"] for node in ray.nodes() if node["Alive"]], ray.available_resources())

    def may_fit(self, each: Resources, count: int) -> bool:
        """Whether enough is free for `count` processes, and some node is large enough for one."""
        enough_is_free = all(self.free.get(name, 0) + 1e-6 >= count * amount for name, amount in each.items())
        return enough_is_free and any(
            all(node.get(name, 0) >= amount for name, amount in each.items()) for node in self.nodes
        )

    def cpus_for_each(self, count: int) -> float:
        """The most whole CPUs that each of `count` processes is sure to find free, or else a part of one."""
        sizes = [int(node.get("CPU", 0)) for node in self.nodes]
        free = int(self.free.get("CPU", 0)) or sum(sizes)  # If none is free, some may be about to be.

        def places(cpus: int) -> int:
            # Each busy CPU spoils at most one place, and on each node fewer than `cpus` free ones are left over.
            unspoilt = sum(size // cpus for size in sizes) - (sum(sizes) - free)
            return max(unspoilt, math.ceil((free - len(sizes) * (cpus - 1)) / cpus))

        if fitting := [cpus for cpus in range(1, max(sizes) + 1) if places(cpus) >= count]:
            return max(fitting)
        processes_per_cpu = math.ceil(count / max(1, free))
        return max(1, 1000 // processes_per_cpu) / 1000

    def comparison(self, each: Resources, count: int) -> str:
        """For an error message, a sentence on each resource: how much `count` processes need, and how much there is."""
        sentences = []
        for name, amount in each.items():
            sizes = [node.get(name, 0) for node in self.nodes]
            sentences.append(
                f"{name}: each asks for {amount:g}, {count * amount:g} in all; the cluster has {sum(sizes):g}, with "
                f"{self.free.get(name, 0):g} free, and at most {max(sizes):g} on one node."
            )
        return " ".join(sentences)
