"""The base class: turns a rule for the step into safe, explicit deltas."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat, _tf_internals
from rlphase._compiled import Metrics, map_tensors
from rlphase.networks import Network
from rlphase.objectives._objective import as_objective, fixed_reference
from rlphase.optimizers._dead_variables import DeadVariableWatch
from rlphase.optimizers._learning_rate import LearningRate
from rlphase.optimizers._problem import Outcome, Problem, Task
from rlphase.optimizers._variables import Served, Tensors, changes, choose, norm, raw_variables, read, write
from rlphase.phase import TRAIN, PhaseContext, check_phase
from rlphase.schedules import Linear, Rate

MOST_SKIPS_IN_A_ROW = 5

_CALLS, _SKIPPED, _SKIPS_IN_A_ROW, _MOVES = range(4)
"""Positions in an optimizer's counters. The last counts the steps that were meant to move the variables."""


class NonFiniteError(FloatingPointError):
    """Several steps in a row had a loss, gradient or step that was not finite."""


class Update(NamedTuple):
    """What `Optimizer.update` did: a delta for each variable; and `loss`, `gradient_norm` and `update_norm`."""

    deltas: Tensors
    metrics: Metrics


class Optimizer:
    """Moves one set of variables, and says by how much. To write a new one, override `compute_step`."""

    _needs_objective = True
    _needs_kl = False
    _served: Served | None = None
    _agent_clock: Callable[[], tf.Tensor] | None = None
    _penalized: tuple[Network, ...] = ()
    _traced = False

    def __init_subclass__(cls) -> None:
        if "compute_step" in vars(cls) and cls._run is not Optimizer._run:
            raise TypeError(
                f"{cls.__name__} overrides compute_step, which its base class never calls. "
                "Subclass rlphase.optimizers.Optimizer itself."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not isinstance(getattr(type(self), name, None), property):
            self._check_assignment(name, value)
        super().__setattr__(name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        """A setting that is assigned to must not be ignored in silence."""
        kind = type(self).__name__
        if type(self).__module__.startswith("rlphase.") and (f"_{name}" in vars(self) or name == "learning_rate"):
            raise AttributeError(
                f"{kind}'s {name} cannot be assigned to. Only the learning_rate of an Adam, Gradient or Evolutionary "
                "can; for another setting, give the constructor a schedule."
            )
        is_setting = isinstance(value, numbers.Real | Linear | LearningRateSchedule) and hasattr(self, name)
        if self._traced and is_setting and tf.executing_eagerly() and value is not getattr(self, name):
            warnings.warn(
                f"The compiled update keeps the {name} that this {kind} had when it was traced. Use a schedule, or "
                "keep the value in a tf.Variable and call its `assign`.",
                stacklevel=3,
            )

    def compute_step(self, problem: Problem) -> Sequence[tf.Tensor]:
        """What to add to each of `problem.variables`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_step(self, problem).")

    def build(self, variables: Sequence[tf.Variable]) -> None:
        """Called once with the trainable variables. Create slots here, as attributes or lists of variables."""

    def step(
        self, variables: Sequence[Any], objective: Any = None, batch: Any = (), *, phase: PhaseContext = TRAIN
    ) -> Tensors:
        """Takes one step, and returns a delta for each variable: the forward pass's writes plus the step.

        Args:
            variables: the same list at every call. `network.weights` includes BatchNorm's statistics.
            objective: `objective(batch, phase)` gives a scalar or a loss per example.
            batch: a nest of `[B, ...]` arrays.
            phase: the phase of the pass that the step learns from.
        """
        return self._call(variables, objective, batch, phase, keep=True).deltas

    def propose(
        self, variables: Sequence[Any], objective: Any = None, batch: Any = (), *, phase: PhaseContext = TRAIN
    ) -> Tensors:
        """Like `step`, but `variables` keep their values. Slots and seeds advance."""
        return self._call(variables, objective, batch, phase, keep=False).deltas

    def update(
        self,
        objective: Any = None,
        batch: Any = (),
        *,
        phase: PhaseContext = TRAIN,
        variables: Sequence[Any] | None = None,
        clock: Any = None,
        reference: Any = None,
    ) -> Update:
        """Like `step`, but returns `deltas` and `metrics`.

        Args:
            objective: `objective(batch, phase)` gives a scalar or a loss per example.
            batch: a nest of `[B, ...]` arrays.
            phase: the phase of the pass that the step learns from.
            variables: as in `step`. Leave them out for an optimizer that `Agent.add_optimizer` gave.
            clock: the step that schedules are read at. By default the agent's steps, or else this optimizer's calls.
            reference: what the objective's `reference` gave earlier, such as the policy at the start of a round.
        """
        if self._agent_clock is not None and variables is None:
            check_phase(phase)
            return self._update(objective, batch, phase, self._agent_clock() if clock is None else clock, reference)
        if variables is None:
            raise TypeError("This optimizer belongs to no agent, so `update` needs variables=network.weights.")
        return self._call(variables, objective, batch, phase, clock, reference, keep=True)

    @property
    def skipped(self) -> int:
        """How many steps changed nothing because they, their loss or their gradient were not finite."""
        return 0 if self._served is None else int(_tf_internals.value_of(self._counters)[_SKIPPED])

    def check(self) -> None:
        """Raises `NonFiniteError` or warns of dead variables, if the latest steps call for it.

        Eager steps and agents do this themselves. Call it between calls of a `tf.function` of your own.
        """
        if self._served is None:
            return
        counters = _tf_internals.value_of(self._counters)
        if changed := self._served.newly_frozen_or_thawed():
            warnings.warn(
                f"`trainable` of {', '.join(changed)} has changed, but an optimizer keeps to what it was at the "
                "start. Set it inside the network's factory, and build a new agent or optimizer.",
                stacklevel=2,
            )
        self._watch.look(int(counters[_MOVES]))
        if (skips := counters[_SKIPS_IN_A_ROW]) >= MOST_SKIPS_IN_A_ROW:
            self._counters[_SKIPS_IN_A_ROW].assign(0)
            raise NonFiniteError(
                f"The loss, its gradient or the step was NaN or infinite in {skips} steps in a row, which changed "
                "nothing. Look at the scale of rewards and observations, the learning rate, and any log, root or "
                'division in the network or loss. compile="eager" lets a debugger in.'
            )

    def _call(
        self,
        variables: Sequence[Any],
        objective: Any,
        batch: Any,
        phase: PhaseContext,
        clock: Any = None,
        reference: Any = None,
        *,
        keep: bool,
    ) -> Update:
        check_phase(phase)
        served = self._bind(variables)
        eager = tf.executing_eagerly()
        state = [*served.touched, *self._state()] if eager else []
        before, kept = read(state), [] if keep else read(served.all)
        moves = self._counters[_MOVES]
        try:
            update = self._update(objective, map_tensors(tf.convert_to_tensor, batch), phase, clock, reference)
        except BaseException:
            write(state, before)
            raise
        if not keep:
            write(served.all, kept)
            self._counters[_MOVES].assign(moves)
        if eager:
            self.check()
        return update

    def _update(
        self, objective: Any, batch: Any, phase: PhaseContext, clock: Any = None, reference: Any = None
    ) -> Update:
        served = self._served
        assert served is not None
        if objective is not None or any(part._needs_objective for part in self._parts()):
            objective = as_objective(objective)
            self._check_kl(objective._has_kl(), "the objective")
            reference = fixed_reference(objective, batch, phase) if reference is None else reference
        counters = self._counters.read_value()
        task = Task(
            served, objective, batch, reference, phase, counters[_CALLS] if clock is None else clock, self._penalized
        )
        safe = set(map(id, self._guarded_by_itself(served)))
        state = [each for each in (*served.touched, *self._slots(), *self._generators()) if id(each) not in safe]
        before, kept = read(served.all), read(state)
        outcome = self._run(task)
        task.take(outcome)
        size = norm(outcome.step)
        if outcome.finite is not True:
            outcome = outcome._replace(finite=outcome.finite & tf.math.is_finite(size))
            write(state, choose(outcome.finite, read(state), kept))
        self._counters.assign(_counted(counters, outcome.finite, outcome.meant), read_value=False)
        # Agents call `check` when a metric is not finite, so one of them has to show a skipped step.
        is_shown = ~tf.math.is_finite(outcome.loss + outcome.gradient_norm)
        moved = tf.where(outcome.finite, size, tf.where(is_shown, 0.0, math.nan))
        for part in self._parts():
            part._traced |= not tf.executing_eagerly()
        metrics = {"loss": outcome.loss, "gradient_norm": outcome.gradient_norm, "update_norm": moved}
        return Update(changes(read(served.all), before), metrics)

    def _run(self, task: Task) -> Outcome:
        problem = Problem(task)
        step = [tf.convert_to_tensor(entry) for entry in self.compute_step(problem)]
        if [entry.shape for entry in step] != [variable.shape for variable in problem.variables]:
            raise ValueError(
                f"{type(self).__name__}.compute_step must return one tensor for each of problem.variables, of "
                f"shapes {[tuple(v.shape) for v in problem.variables]}; got {[tuple(s.shape) for s in step]}."
            )
        return problem._outcome(step, problem._finite)

    def _guarded_by_itself(self, served: Served) -> list[tf.Variable]:
        """What a step that is not finite leaves as it was. To be rewound, all else is copied in every step."""
        return []

    def _inner(self) -> list["Optimizer"]:
        return []

    def _parts(self) -> Iterator["Optimizer"]:
        yield self
        for inner in self._inner():
            yield from inner._parts()

    def _check_kl(self, has_kl: bool, holder: str) -> None:
        for part in self._parts():
            if part._needs_kl and not has_kl:
                raise ValueError(
                    f"{type(part).__name__} needs a KL divergence, and {holder} has none. Use it on a policy, "
                    "with an Objective that defines `kl` such as PolicyGradient, or choose another optimizer."
                )

    def _bind(self, variables: Sequence[Any], seed: int = 0) -> Served:
        """Ties the optimizer and those inside it to their variables, the first time."""
        if self._served is not None and [*map(id, raw_variables("variables", variables))] == [
            *map(id, self._served.all)
        ]:
            return self._served
        parts = list(self._parts())
        for part in parts:
            if part._served is not None or parts.count(part) > 1:
                raise ValueError(
                    f"This {type(part).__name__} already serves a set of variables, and its state belongs to "
                    "them. Create a new optimizer for each use."
                )
        served = Served(variables)
        if not served.trainable:
            raise ValueError("None of the variables is trainable. Unfreeze a layer, or pass other variables.")
        with tf.init_scope():
            for index, part in enumerate(parts):
                part._prepare(served, seed + index)
            self._counters = tf.Variable(tf.zeros(4, tf.int64), trainable=False)
            self._watch = DeadVariableWatch(served)
        for part in parts:
            part._served = served
        return served

    def _prepare(self, served: Served, seed: int) -> None:
        self.build(served.trainable)

    def _own_slots(self) -> list[tf.Variable]:
        lists = [
            value if isinstance(value, list | tuple) else [value]
            for name, value in sorted(vars(self).items())
            if name != "_counters"
        ]
        return [
            _keras_compat.raw(entry)
            for entries in lists
            for entry in entries
            if isinstance(entry, _keras_compat.VARIABLE_TYPES)
        ]

    def _slots(self) -> list[tf.Variable]:
        return [slot for part in self._parts() for slot in part._own_slots()]

    def _generators(self) -> list[tf.Variable]:
        """Kept apart from the slots: rewinding them with a rejected step would repeat it for ever."""
        return [part._draws.state for part in self._parts() if isinstance(part, Random)]

    def _state(self) -> list[tf.Variable]:
        return [self._counters, *self._slots(), *self._generators()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._inner()))})"


class WithLearningRate(Optimizer):
    """An optimizer whose learning rate can be read and assigned to."""

    _rate: LearningRate

    @property
    def learning_rate(self) -> Rate:
        """The number or schedule. A number that is assigned holds from the next step on, compiled or not."""
        return self._rate.setting

    @learning_rate.setter
    def learning_rate(self, setting: Rate) -> None:
        if hasattr(self, "_rate"):
            self._rate.assign(setting)
        else:
            self._rate = LearningRate(setting)

    def _prepare(self, served: Served, seed: int) -> None:
        super()._prepare(served, seed)
        self._rate.build()


def count_skipped(optimizer: Optimizer, count: int) -> None:
    """Adds steps that a copy of this optimizer skipped elsewhere."""
    if count:
        optimizer._counters[_SKIPPED].assign(optimizer.skipped + count)


def _counted(counters: tf.Tensor, finite: Any, meant: Any) -> tf.Tensor:
    """The counters after one more step."""
    taken = counters * [1, 1, 0, 1] + [1, 0, 0, 0] + tf.cast(meant, tf.int64) * [0, 0, 0, 1]
    return tf.where(finite, taken, counters + [1, 1, 1, 0])  # noqa: RUF005


class Draws:
    """A stream of random numbers that is the same in every compile mode."""

    def __init__(self, seed: int) -> None:
        self.state = tf.Variable([seed, 0], dtype=tf.int64, trainable=False)

    def uniform(self, size: int) -> tf.Tensor:
        return _keras_compat.portable_uniform([size], self.state.assign_add(tf.constant([0, 1], tf.int64)))

    def normal(self, size: int) -> tf.Tensor:
        return tf.math.ndtri(self.uniform(size) + 2**-24)


class Random(Optimizer):
    """An optimizer that draws numbers. Without a seed of its own, it takes its agent's."""

    _seed: int | None = None

    def _prepare(self, served: Served, seed: int) -> None:
        self._draws = Draws(seed if self._seed is None else self._seed)
