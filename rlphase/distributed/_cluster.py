"""The Ray cluster, and the workers on it."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from rlphase._checks import import_extra
from rlphase.distributed._worker import Worker

_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def connected() -> Iterator[Any]:
    """Gives `ray`, on the cluster that the user has joined, or else on a private one that ends with the block."""
    unset = {name: value for name, value in _LOCAL_ONLY.items() if name not in os.environ}
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    # While Ray allows clusters, it swaps 127.0.0.1 for the outward address. This process read that at import.
    constants: Any = importlib.import_module("ray._private.ray_constants")
    allowed, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    os.environ.update(unset)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level="warning",
            # So that the workers can import whatever this process can.
            runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}},
        )
        yield ray
    finally:
        ray.shutdown()
        constants.ENABLE_RAY_CLUSTER = allowed
        for name in unset:
            del os.environ[name]


def worker_class(ray: Any, workers: int) -> Any:
    """The actor class, with an even share of the cluster's CPUs and no more threads than that."""
    cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    # The largest whole share at which all workers fit on the nodes; or a part of one CPU, if none does.
    fitting = [share for share in range(1, int(max(cpus)) + 1) if sum(count // share for count in cpus) >= workers]
    share = max(fitting) if fitting else 1 / -(-workers // max(1, int(sum(cpus))))
    threads = str(max(1, int(share)))
    variables = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), threads)
    return ray.remote(
        num_cpus=int(share * 1000) / 1000, runtime_env={"env_vars": variables}, scheduling_strategy="SPREAD"
    )(Worker)
