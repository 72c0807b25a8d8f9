"""The connection to Ray, and what its cluster has room for."""

import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rlphase._checks import import_extra

_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Connection:
    """Several blocks may use one private Ray. It ends with the last of them."""

    def __init__(self) -> None:
        self._users, self._cleanup = 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Any]:
        """Gives `ray`, on the cluster that the user has joined, or else on a private one."""
        ray = import_extra("ray", "ray")
        if not ray.is_initialized():
            self._cleanup.enter_context(_private(ray))
        self._users += 1
        try:
            yield ray
        finally:
            self._users -= 1
            if not self._users:
                self._cleanup.close()


connected = _Connection()


@contextlib.contextmanager
def _private(ray: Any) -> Iterator[None]:
    unset = {name: value for name, value in _LOCAL_ONLY.items() if name not in os.environ}
    # While Ray allows clusters, it swaps 127.0.0.1 for the outward address. This process read that at import.
    constants: Any = importlib.import_module("ray._private.ray_constants")
    allowed, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    on_sigterm = signal.getsignal(signal.SIGTERM)
    os.environ.update(unset)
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
        constants.ENABLE_RAY_CLUSTER = allowed
        for name in unset:
            del os.environ[name]
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own handler there.


def cpus_by_node(ray: Any) -> list[tuple[float, float]]:
    """For each living node, its free CPUs and all its CPUs."""
    free = importlib.import_module("ray._private.state").available_resources_per_node()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return [(free.get(node["NodeID"], {}).get("CPU", 0), node["Resources"].get("CPU", 0)) for node in nodes]


def room_for(nodes: list[tuple[float, float]], cpus: float) -> int:
    """How many processes of that size fit into the free CPUs."""
    return sum(int(free / cpus + 1e-6) for free, _ in nodes)


def even_share(nodes: list[tuple[float, float]], processes: int) -> float:
    """The most whole CPUs that each process can have of those that are free, or else a part of one."""
    whole = [int(free) for free, _ in nodes]
    if not any(whole):  # Some may be about to be freed.
        whole = [int(total) for _, total in nodes]
    fitting = [share for share in range(1, max(whole) + 1) if sum(cpus // share for cpus in whole) >= processes]
    if fitting:
        return max(fitting)
    per_cpu = -(-processes // max(1, sum(whole)))
    return max(1, 1000 // per_cpu) / 1000
