"""Every use of TensorFlow's private names, each with a fallback for a TensorFlow in which the name has changed.

The private names only save time. Without them an agent computes the same results through public calls.
"""

import functools
import pkgutil
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf

ArrayFunction: TypeAlias = Callable[[list[np.ndarray]], list[np.ndarray]]
Reader: TypeAlias = Callable[[], list[np.ndarray]]
Handles: TypeAlias = Sequence[tuple[tf.Tensor, tf.DType]]
"""Variables, each given by its handle and its dtype."""

# The classes of a `tf.function` and of one of its traces. TensorFlow exports only their abstract bases.
if TYPE_CHECKING:
    Function: TypeAlias = Any
    ConcreteFunction: TypeAlias = Any
else:
    Function = type(tf.function(lambda: None))
    ConcreteFunction = tf.types.experimental.ConcreteFunction.__subclasses__()[0]


def _private(name: str) -> Any:
    """The object called "module:attribute" inside the `tensorflow` package, or None if it is gone."""
    try:
        return pkgutil.resolve_name(f"tensorflow.{name}")
    except (ImportError, AttributeError):
        return None


_eager_context = _private("python.eager.context:context")
_quick_execute = _private("python.eager.execute:quick_execute")
_EagerTensor = _private("python.framework.ops:EagerTensor")
_bindings = _private("python.pywrap_tfe:")
_optimization_barrier = _private("compiler.tf2xla.python.xla:optimization_barrier")
_enclosing_xla_context = _private("python.ops.control_flow_ops:get_enclosing_xla_context")
_VARIABLE_CLASSES = [
    _private("python.ops.resource_variable_ops:BaseResourceVariable"),
    _private("python.ops.resource_variable_ops:ResourceVariable"),
]
_EXECUTORS = {
    name: getattr(_bindings, name, None)
    for name in ("TFE_Py_Execute", "TFE_Py_ExecuteCancelable", "TFE_Py_FastPathExecute")
}
"""The C functions through which Python has TensorFlow run any op or compiled function."""


# Fast calls.


def direct_call(function: ConcreteFunction, *, inline: bool) -> ArrayFunction:
    """Makes a concrete function take and return NumPy arrays, and skips the checks that it would make on each call.

    For a small network those checks cost more than the arithmetic. The function runs on the device that is current
    now, wherever it is called later.

    Args:
        function: takes tensors, and returns a list of tensors.
        inline: whether to run it on the calling thread, which is faster if it is a single XLA program.
    """
    device = current_device()
    return _fast_call(function, device, inline=inline) if has_fast_calls() else public_call(function, device)


def public_call(function: Callable[..., Sequence[tf.Tensor]], device: str) -> ArrayFunction:
    """Makes any function of tensors take and return NumPy arrays, and run on `device`."""

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with tf.device(device):
            results = function(*map(tf.constant, arrays))
        return [np.array(tf.convert_to_tensor(result).numpy()) for result in results]

    return call


def current_device() -> str:
    """The full name of the device on which a new variable would be placed."""
    with tf.init_scope():
        return str(tf.Variable(0.0, trainable=False).device)


def variable_reader(variables: Handles) -> Reader:
    """A function that gives the present values of the variables. Do not write to those arrays.

    The arrays may share memory with the variables, and still keep their values: TensorFlow moves a variable to
    new memory if it is written while such an array is alive.
    """
    devices = {handle.device for handle, _ in variables}
    if len(devices) == 1 and has_fast_calls():
        return _fast_reader(variables)
    return lambda: [
        np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()) for handle, dtype in variables
    ]


def value_of(variable: tf.Variable) -> np.ndarray:
    """A variable's value, in a fraction of the time of its `numpy()`. Do not write to the array."""
    return variable_reader([(variable.handle, variable.dtype)])()[0]


def _fast_call(function: ConcreteFunction, device: str, *, inline: bool) -> ArrayFunction:
    context = _eager_context()
    context.ensure_initialized()
    function.add_to_graph()
    name = function.name
    output_count = len(function.outputs)
    captured = list(function.captured_inputs)
    # The config steers the optimisation of a graph, and costs time in each call. One XLA program has no use for it.
    config = context.function_call_options.config_proto_serialized
    attributes = ("executor_type", "SINGLE_THREADED_EXECUTOR") if inline else ("config_proto", config)
    # All that `_quick_execute` asks of the context, with the device fixed. Entering `tf.device` would be slower.
    pinned = types.SimpleNamespace(_handle=context._handle, device_name=device, ensure_initialized=lambda: None)

    def call(arrays: list[np.ndarray], _keep_alive: Any = function) -> list[np.ndarray]:
        inputs = [_EagerTensor(array, None) for array in arrays]  # Naming a device would run an op for each.
        results = _quick_execute(name, output_count, inputs + captured, attributes, pinned)
        return [result._numpy().copy() for result in results or ()]

    return call


def _fast_reader(variables: Handles) -> Reader:
    """Reads variables of one device in a single op, with no copy on a CPU. `OpWatch` does not see that op."""
    context = _eager_context()
    execute: Any = _EXECUTORS["TFE_Py_Execute"]
    handles = [handle for handle, _ in variables]
    device = handles[0].device
    attributes = ("N", len(handles), "dtypes", [dtype.as_datatype_enum for _, dtype in variables])

    def read() -> list[np.ndarray]:
        tensors = execute(context._handle, device, b"_ReadVariablesOp", handles, attributes, len(handles))
        return [tensor._numpy() for tensor in tensors]

    return read


class OpWatch:
    """Tells whether TensorFlow has run anything, on any thread. If it has not, no variable can have changed.

    Asking costs nothing, whereas reading a small network's variables takes as long as its forward pass in NumPy.
    Only between `start` and `stop` are TensorFlow's executors wrapped. Use `op_watch`, the one instance.

    Attributes:
        epoch: while anyone watches, it is replaced by a new object whenever an op or a function has run.
    """

    def __init__(self) -> None:
        self.epoch = object()
        self._watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._wrappers = {name: functools.partial(self._execute, executor) for name, executor in _EXECUTORS.items()}

    def start(self, watcher: object) -> None:
        """Watches until every watcher has called `stop`. It needs `has_fast_calls()`."""
        with self._lock:
            self._watchers.add(watcher)
            self.epoch = object()
            vars(_bindings).update(self._wrappers)

    def stop(self, watcher: object) -> None:
        with self._lock:
            self._watchers.discard(watcher)
            if not self._watchers:
                vars(_bindings).update(_EXECUTORS)

    def is_still(self, epoch: object) -> bool:
        """Whether it is certain that nothing has run since an earlier `epoch`."""
        return epoch is self.epoch and bool(self._watchers)

    def _execute(self, executor: Any, /, *args: Any) -> Any:
        try:
            return executor(*args)
        finally:
            self.epoch = object()


op_watch = OpWatch()


@functools.cache
def has_fast_calls() -> bool:
    """Whether the private names behind the fast calls work in this TensorFlow. If they do not, it warns once."""
    try:
        with tf.init_scope():
            _try_fast_calls()
    except Exception as error:  # There is no telling how a private function fails once it has changed.
        warnings.warn(
            f"rlphase's fast calls do not work with TensorFlow {tf.__version__} ({error!r}), so it uses public ones, "
            "which give the same results more slowly. A newer rlphase may know this TensorFlow.",
            stacklevel=2,
        )
        return False
    return True


def _try_fast_calls() -> None:
    """Writes a variable in each way that there is, and raises unless the fast calls see every write."""
    variable = tf.Variable(0.0)
    read = _fast_reader([(variable.handle, variable.dtype)])
    add = tf.function(lambda x: [variable.assign_add(x)], autograph=False).get_concrete_function(tf.TensorSpec(()))
    fast_add = _fast_call(add, variable.device, inline=True)
    one = tf.constant(1.0)
    writes = [lambda: variable.assign_add(one), lambda: add(one), lambda: fast_add([np.ones((), np.float32)])]
    if None in _EXECUTORS.values():
        raise AttributeError(f"one of {list(_EXECUTORS)} is missing")
    op_watch.start(_try_fast_calls)
    try:
        for count, write in enumerate(writes):
            epoch = op_watch.epoch
            (before,) = read()
            write()
            if op_watch.epoch is epoch or before != count or read() != [count + 1]:
                raise RuntimeError("a write to a variable went unnoticed")
    finally:
        op_watch.stop(_try_fast_calls)


# Tracing.


def write_methods() -> list[tuple[type, str]]:
    """The class and name of each method through which a variable can be written. Empty if they are not all known.

    Those of `ConcreteFunction` run a graph, which may write any variable.
    """
    names = ("assign", "assign_add", "assign_sub", "_lazy_read")  # Every scatter ends in the last.
    if not hasattr(ConcreteFunction, "_call_flat") or not all(hasattr(k, n) for k in _VARIABLE_CLASSES for n in names):
        return []
    methods = [(kind, name) for name in names for kind in _VARIABLE_CLASSES if name in vars(kind)]
    return [*methods, (ConcreteFunction, "_call_flat")]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as `tf.function` would trace it, so that it may branch and loop on tensors."""
    if tf.executing_eagerly():
        return function
    return functools.wraps(function, updated=())(functools.partial(_converting_call(), function))


@functools.cache
def _converting_call() -> Callable[..., Any]:
    """AutoGraph converts whatever a converted function calls, also the methods and objects that `to_graph` refuses."""

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return tf.autograph.to_graph(call)


def untraced(function: Function) -> Callable[..., Any]:
    """The Python code of a `tf.function`, converted by AutoGraph unless the function has that turned off."""
    code = function.python_function
    return with_autograph(code) if getattr(function, "_autograph", True) else code


def inside_xla() -> bool:
    """Whether the code that is being traced will be compiled by XLA. False if TensorFlow does not tell."""
    return not tf.executing_eagerly() and _enclosing_xla_context is not None and _enclosing_xla_context() is not None


def stored(tensor: tf.Tensor) -> tf.Tensor:
    """The same tensor, which XLA must put in memory and not fuse into the code that reads it."""
    if _optimization_barrier is None or not inside_xla():
        return tensor
    return _optimization_barrier(tensor)[0]
