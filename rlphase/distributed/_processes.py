"""A group of processes on Ray, which are placed together and replaced when they die."""

import contextlib
import dataclasses
import io
import math
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from rlphase._checks import import_extra
from rlphase.distributed._cluster import connected, cpus_by_node, even_share, room_for

PLACEMENT_TIMEOUT = 5.0
_MOST_DEATHS_IN_A_ROW = 3
_SECONDS_TO_CLOSE = 5
_SECONDS_FOR_A_BUSY_CLUSTER = 60

Future: TypeAlias = Any


class Died(Exception):
    """A process has ended, or its result is lost."""


@dataclasses.dataclass(frozen=True)
class Demand:
    """What to ask the cluster for.

    Attributes:
        noun: what messages call one process.
        cpus: for each process. None is an even share of the free ones, up to `most_cpus`.
        timeout: the seconds to wait for them.
        fix: what else the user can do if there is no room.
    """

    noun: str
    count: int
    cpus: float | None = None
    most_cpus: float = math.inf
    timeout: float = PLACEMENT_TIMEOUT
    fix: str = ""


def serialized(what: str, value: Any, substitute: Callable[[Any], Any] = lambda _: None) -> bytes:
    """`value` for another process. `substitute` may say how to make an object there, as `__reduce__` does."""
    cloudpickle: Any = import_extra("ray", "ray").cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            return substitute(part) or super().reducer_override(part)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except Exception as error:  # A `__reduce__` may raise anything.
        raise TypeError(
            f"{what} cannot be sent to another process: {error}. Make such an object inside the function that "
            "needs it, so that each process makes its own."
        ) from error
    return file.getvalue()


class Host:
    """Runs in a process, and holds one object."""

    def __init__(self, factory: bytes) -> None:
        tf.config.set_visible_devices([], "GPU")  # Also those that are not CUDA's.
        self._factory = factory
        self._held: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        if self._held is None:  # Only now, so that an error reaches the caller as it is, and not as a death.
            self._held = pickle.loads(self._factory)()
        return getattr(self._held, method)(*arguments)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()


@contextlib.contextmanager
def started(demand: Demand, factory: Callable[[], bytes]) -> Iterator["Processes"]:
    """Runs the processes for the length of a block. `factory` gives a serialized function that makes one's object."""
    with connected() as ray, contextlib.closing(Processes(ray, demand, factory)) as processes:
        processes.start()
        yield processes


class Processes:
    """Each has an index, which passes to its replacement, and works through its calls in order."""

    def __init__(self, ray: Any, demand: Demand, factory: Callable[[], bytes]) -> None:
        self._ray, self._demand, self._factory = ray, demand, factory
        self.count = demand.count
        self._cpus = demand.cpus or min(even_share(cpus_by_node(ray), demand.count), demand.most_cpus)
        self._group = ray.util.placement_group([{"CPU": self._cpus}] * demand.count, strategy="SPREAD")
        self._class = ray.remote(Host)
        self._handles: list[Any] = []
        self._deaths = [0] * demand.count
        """In each place, since a process there last did its work."""
        self._look_at, self._unplaced = math.inf, 0
        """When to look whether replacements have found room, and how many had not at the last look."""

    def start(self) -> None:
        if not self._group.wait(self._demand.timeout):
            has_room = room_for(cpus_by_node(self._ray), self._cpus) >= self.count
            if not self._group.wait(_SECONDS_FOR_A_BUSY_CLUSTER if has_room else 1):
                raise RuntimeError(self._no_room(self.count))
        for index in range(self.count):
            self._handles.append(self._spawn(index))

    def _spawn(self, index: int) -> Any:
        threads = str(max(1, int(self._cpus)))
        variables = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), threads)
        return self._class.options(
            num_cpus=self._cpus,
            runtime_env={"env_vars": variables | {"CUDA_VISIBLE_DEVICES": "-1"}},
            scheduling_strategy=self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                self._group, placement_group_bundle_index=index
            ),
        ).remote(self._factory())

    def _no_room(self, count: int) -> str:
        demand, nodes = self._demand, cpus_by_node(self._ray)
        free, total = map(sum, zip(*nodes))
        return (
            f"Ray has found no room for {count} {demand.noun}(s) in {demand.timeout:g} s. They ask for "
            f"{self._cpus:g} CPU(s) each, {count * self._cpus:g} in all. Of the cluster's {total:g} CPU(s), {free:g} "
            f"are free, and at most {max(nodes)[0]:g} on one node. End other work on it, or add nodes.{demand.fix}"
        )

    def share(self, value: Any) -> Any:
        """Puts a value into the object store. As an argument of `call`, the result arrives as that value."""
        return self._ray.put(value)

    def call(self, index: int, method: str, *arguments: Any) -> Future:
        return self._handles[index].call.remote(method, *arguments)

    def finished(self, futures: Sequence[Future], seconds: float, *, needs_all: bool = False) -> list[Future]:
        """Those that have a result, in their order, after waiting at most so long for the first.

        Replacements that find no room are an error if no process is left, or with `needs_all`, and else a warning.
        """
        if time.monotonic() > self._look_at:
            self._look_for_unplaced(needs_all)
        done = self._ray.wait(list(futures), num_returns=len(futures), timeout=0)[0]
        return done if done or not seconds else self._ray.wait(list(futures), timeout=seconds)[0]

    def _look_for_unplaced(self, needs_all: bool) -> None:
        self._look_at = time.monotonic() + self._demand.timeout if any(self._deaths) else math.inf
        nodes = self._ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        before, self._unplaced = self._unplaced, sum(not node for node in nodes.values())
        if self._unplaced >= (1 if needs_all else self.count):
            raise RuntimeError(self._no_room(self._unplaced))
        if self._unplaced > before:
            warnings.warn(f"{self._no_room(self._unplaced)} Training goes on with the others.", stacklevel=2)

    def result(self, future: Future) -> Any:
        """Waits for it. An error in the process is raised here, with its traceback."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(future)
        except errors.RayTaskError:  # Even if it is one of those below, from an env that uses Ray itself.
            raise
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise Died(str(error)) from error

    def note_work(self, index: int) -> None:
        """The process has done its work, so the deaths in its place are no longer in a row."""
        self._deaths[index] = 0

    def replace_dead(self, index: int, death: Died, lost: str) -> None:
        """Warns of what is `lost`, or gives up if none lives long enough to work."""
        noun = self._demand.noun
        self._deaths[index] += 1
        if self._deaths[index] >= _MOST_DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"{noun.capitalize()} {index} died {self._deaths[index]} times in a row without sending anything. "
                "Look at its memory, at whether the env ends its process, and at whether rlphase and your modules "
                "can be imported on every node."
            ) from death
        warnings.warn(f"{noun.capitalize()} {index} died, and is replaced. {lost}", stacklevel=2)
        self.replace(index)
        self._look_at = time.monotonic() + self._demand.timeout

    def replace(self, index: int) -> None:
        self._ray.kill(self._handles[index])
        self._handles[index] = self._spawn(index)

    def close(self) -> None:
        """Lets the processes close their envs, and ends them."""
        handles, self._handles = self._handles, []
        if not self._ray.is_initialized():
            return
        try:
            if closing := [handle.close.remote() for handle in handles]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        finally:
            for handle in handles:
                self._ray.kill(handle)
            self._ray.util.remove_placement_group(self._group)
