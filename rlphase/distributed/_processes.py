"""A group of processes on Ray, which are placed together, watched, and replaced when they die."""

import contextlib
import dataclasses
import io
import math
import os
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from rlphase._checks import check_number, import_extra
from rlphase.distributed._cluster import Capacity, Resources, connected

PLACEMENT_TIMEOUT = 5.0
_MOST_DEATHS_IN_A_ROW = 3
_SECONDS_TO_CLOSE = 5
_SECONDS_FOR_A_SLOW_CLUSTER = 60
_SECONDS_UNTIL_LATE = 60.0
_LATE_FACTOR = 3
"""An answer is late only once it has also taken this many times as long as the slowest so far."""

_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
_RAY_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector", "runtime_env")
"""Those that say what a process needs. Ray's others would undo its placement, its replacement or its order of calls."""

Future: TypeAlias = Any
"""Ray's reference to the result of a call."""


def checked_ray_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a user's `ray_options`, without those that are None."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f'ray_options must be a dict, such as {{"num_gpus": 0.5}}; got {options!r}.')
    given = {name: value for name, value in (options or {}).items() if value is not None}
    if others := [name for name in given if name not in _RAY_OPTIONS]:
        raise ValueError(
            f"ray_options takes {', '.join(_RAY_OPTIONS)}; got {others}. rlphase places and replaces the processes "
            "itself, so leave out the rest."
        )
    if "num_cpus" in given:
        check_cpus("num_cpus", given["num_cpus"])
    return given


def check_cpus(name: str, cpus: float) -> None:
    check_number(name, cpus, 0.001)
    if cpus > 1 and cpus != int(cpus):
        raise ValueError(f"{name} must be a whole number or below 1, got {cpus}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """What to ask Ray for, and how to speak of it to the user.

    Attributes:
        ray_options: for each process. Without "num_cpus", each gets an even share of the free CPUs.
        most_cpus: the limit of that share.
        placement_timeout: the seconds to wait for the resources.
        noun: what messages call one process.
        if_dead: a sentence on what is lost with a process.
        if_no_room: a sentence on what the user can do if the cluster has no room.
    """

    count: int
    ray_options: Mapping[str, Any]
    most_cpus: float = math.inf
    placement_timeout: float = PLACEMENT_TIMEOUT
    noun: str
    if_dead: str
    if_no_room: str


def serialized(what: str, value: Any, substitute: Callable[[Any], Any] = lambda _: None) -> bytes:
    """Pickles a value for another process.

    Args:
        what: names the value in an error.
        substitute: for an object inside it, may say how to make one in its place, as `__reduce__` does.
    """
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
    """The class that Ray runs in each process. It passes calls on to the object that `factory` makes."""

    def __init__(self, factory: bytes, has_gpu: bool) -> None:
        if not has_gpu:
            tf.config.set_visible_devices([], "GPU")  # CUDA_VISIBLE_DEVICES does not hide other makers' GPUs.
        self._factory = factory
        self._held: Any = None

    def location(self) -> str:
        return f"process {os.getpid()} on {socket.gethostname()}"

    def call(self, method: str, *arguments: Any) -> Any:
        if self._held is None:  # Not in the constructor, where Ray would report the user's error as a death.
            self._held = pickle.loads(self._factory)()
        return getattr(self._held, method)(*arguments)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()


@dataclasses.dataclass
class _Process:
    """One running `Host`.

    Attributes:
        handle: Ray's, for calls.
        location: what `Host.location` gives. It is asked for at the start, since a process that hangs cannot tell.
        deaths: of the processes that had its index before it, since one of them last answered.
        awaited: the last call whose answer was found missing.
        awaited_since: when it first was.
        reported_late: whether the user has been warned about that answer.
    """

    handle: Any
    location: Future
    deaths: int
    awaited: Future = None
    awaited_since: float = 0.0
    reported_late: bool = False


@contextlib.contextmanager
def started(settings: GroupSettings, factory: Callable[[], bytes]) -> Iterator["Processes"]:
    """Runs processes for the length of a block. For each, `factory` gives a pickled function that makes its object."""
    with connected() as ray, contextlib.closing(Processes(ray, settings, factory)) as processes:
        processes.start()
        yield processes


class Processes:
    """Each process has an index, which passes to its replacement, and works through its calls in order."""

    def __init__(self, ray: Any, settings: GroupSettings, factory: Callable[[], bytes]) -> None:
        self.count = settings.count
        self._ray = ray
        self._settings = settings
        self._factory = factory
        even_share = min(Capacity.of(ray).cpus_for_each(self.count), settings.most_cpus)
        self._options = _with_environment({"num_cpus": even_share, **settings.ray_options})
        self._resources = _resources_for(self._options)
        # A placement group reserves room for all the processes or for none, and keeps it for their replacements.
        labels = self._options.pop("label_selector", None)
        selectors = {"bundle_label_selector": [labels] * self.count} if labels else {}
        self._group = ray.util.placement_group([self._resources] * self.count, strategy="SPREAD", **selectors)
        self._host_class = ray.remote(Host)
        self._processes: list[_Process] = []
        self._longest_wait = 0.0
        self._next_placement_check = math.inf
        self._unplaced = 0
        """How many replacements had found no room at the last check."""

    def start(self) -> None:
        if not self._group.wait(self._settings.placement_timeout):
            is_only_slow = Capacity.of(self._ray).may_fit(self._resources, self.count)
            if not self._group.wait(_SECONDS_FOR_A_SLOW_CLUSTER if is_only_slow else 1):
                raise RuntimeError(self._no_room(self.count))
        for index in range(self.count):
            self._processes.append(self._spawn(index, deaths=0))

    def _spawn(self, index: int, deaths: int) -> _Process:
        in_group = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            self._group, placement_group_bundle_index=index
        )
        host_class = self._host_class.options(**self._options, scheduling_strategy=in_group)
        handle = host_class.remote(self._factory(), "GPU" in self._resources)
        return _Process(handle, handle.location.remote(), deaths)

    def _no_room(self, count: int) -> str:
        settings = self._settings
        comparison = Capacity.of(self._ray).comparison(self._resources, count)
        return (
            f"Ray has found no room for {count} {settings.noun}(s) in {settings.placement_timeout:g} s. {comparison} "
            f"End other work on the cluster, or add nodes. {settings.if_no_room}"
        )

    def share(self, value: Any) -> Any:
        """Puts a value into Ray's object store, once for all processes. Pass the result to `call` in its place."""
        return self._ray.put(value)

    def call(self, index: int, method: str, *arguments: Any) -> Future:
        """Calls a method of a process's object, and does not wait for it."""
        return self._processes[index].handle.call.remote(method, *arguments)

    def answered(self, calls: Mapping[int, Future], seconds: float, *, needs_all: bool = False) -> list[int]:
        """The indices of the processes that have answered or died, in the order of `calls`. It warns of late ones.

        Args:
            calls: by the index of a process, the call that it is to answer next.
            seconds: the longest to wait for the first answer.
            needs_all: whether a replacement that finds no room is an error. Else it is one only if no process is left.
        """
        if time.monotonic() > self._next_placement_check:
            self._check_placement(needs_all)
        futures = list(calls.values())
        done, _ = self._ray.wait(futures, num_returns=len(futures), timeout=0)
        if seconds and not done:
            done, _ = self._ray.wait(futures, timeout=seconds)
        finished = set(done)
        for index, future in calls.items():
            if future not in finished:
                self._warn_if_late(index, future)
        return [index for index, future in calls.items() if future in finished]

    def _warn_if_late(self, index: int, future: Future) -> None:
        process = self._processes[index]
        if process.awaited is not future:
            process.awaited = future
            process.awaited_since = time.monotonic()
            process.reported_late = False
        waited = time.monotonic() - process.awaited_since
        if process.reported_late or waited < max(_SECONDS_UNTIL_LATE, _LATE_FACTOR * self._longest_wait):
            return
        process.reported_late = True
        try:
            fix = f"If its env hangs, end {self._ray.get(process.location, timeout=0.1)}, and it will be replaced."
        except self._ray.exceptions.RayError:
            fix = "Its process has not started yet."
        warnings.warn(
            f"{self._settings.noun.capitalize()} {index} has not answered for {waited:.0f} s. {fix}", stacklevel=2
        )

    def _check_placement(self, needs_all: bool) -> None:
        """A replacement finds no room if its node has left the cluster, and Ray would then wait for ever."""
        is_replacing = any(process.deaths for process in self._processes)
        self._next_placement_check = time.monotonic() + self._settings.placement_timeout if is_replacing else math.inf
        nodes = self._ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        unplaced = sum(not node for node in nodes.values())
        if unplaced >= (1 if needs_all else self.count):
            raise RuntimeError(self._no_room(unplaced))
        if unplaced > self._unplaced:
            warnings.warn(f"{self._no_room(unplaced)} Training goes on with the others.", stacklevel=2)
        self._unplaced = unplaced

    def result(self, index: int, future: Future) -> Any:
        """What a call returned, or None if the process has died and been replaced. Its errors are raised here."""
        errors = self._ray.exceptions
        try:
            result = self._ray.get(future)
        except errors.RayTaskError:  # It may be one of those below too, if it comes from an env that uses Ray itself.
            raise
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as death:
            self._replace_dead(index, death)
            return None
        process = self._processes[index]
        process.deaths = 0
        if process.awaited is future:
            self._longest_wait = max(self._longest_wait, time.monotonic() - process.awaited_since)
            process.awaited = None  # Or Ray would keep the result in memory.
        return result

    def _replace_dead(self, index: int, death: Exception) -> None:
        name = f"{self._settings.noun.capitalize()} {index}"
        process = self._processes[index]
        process.deaths += 1
        if process.deaths >= _MOST_DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"{name} died {process.deaths} times in a row without sending anything. Look at its memory, at "
                "whether the env ends its process, and at whether rlphase and your modules can be imported on every "
                "node."
            ) from death
        warnings.warn(f"{name} died, and is replaced. {self._settings.if_dead}", stacklevel=2)
        self.replace(index)
        self._next_placement_check = time.monotonic() + self._settings.placement_timeout

    def replace(self, index: int) -> None:
        """Ends a process, and starts another with its index."""
        process = self._processes[index]
        self._ray.kill(process.handle)
        self._processes[index] = self._spawn(index, process.deaths)

    def close(self) -> None:
        """Lets the processes close their envs, and ends them."""
        handles = [process.handle for process in self._processes]
        self._processes = []
        if not self._ray.is_initialized():
            return
        try:
            if closing := [handle.close.remote() for handle in handles]:
                self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        finally:
            for handle in handles:
                self._ray.kill(handle)
            self._ray.util.remove_placement_group(self._group)


def _with_environment(options: dict[str, Any]) -> dict[str, Any]:
    """Ray's options, with variables that keep TensorFlow to the CPUs and GPUs that are reserved. The user's prevail."""
    variables = dict.fromkeys(_THREAD_VARIABLES, str(max(1, int(options["num_cpus"]))))
    if options.get("num_gpus"):
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # Or TensorFlow would leave the env none of its memory.
    else:
        variables["CUDA_VISIBLE_DEVICES"] = "-1"
    runtime_env = dict(options.get("runtime_env", {}))
    runtime_env["env_vars"] = variables | runtime_env.get("env_vars", {})
    return options | {"runtime_env": runtime_env}


def _resources_for(options: Mapping[str, Any]) -> Resources:
    """What a placement group has to reserve for a process with these options."""
    resources = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    resources |= options.get("resources", {})
    if "accelerator_type" in options:
        resources[f"accelerator_type:{options['accelerator_type']}"] = 0.001  # This is how Ray asks for a type.
    return {name: float(amount) for name, amount in resources.items() if amount}
