"""Training on Ray: many actors for one learner, or many workers that each learn. Importing this does not import Ray.

With `Actors`, the learner's `_remote_collector` asks a `_runner` in each actor's process for transitions, and the
runner acts with a copy of the agent from `_replicas`. `_workers` is all of `train`. Both ways start their processes
through `_processes`, on a `_cluster`.
"""

from rlphase.distributed._actors import Actors
from rlphase.distributed._workers import train

__all__ = ["Actors", "train"]
